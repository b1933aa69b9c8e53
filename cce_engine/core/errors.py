"""The errors that users are meant to read."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from difflib import get_close_matches


class CCEError(Exception):
    """A problem that the user can fix. Its message names the cause."""


class TrainingError(CCEError):
    """Training cannot be trusted to have learned anything."""


class CopyError(CCEError):
    """No copy of a user's modules can be had that computes as they do."""


def require_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails this too
        shown = f"{Decimal(value):.3g}" if abs(value) > 1e30 else f"{value:,}"
        raise CCEError(f"{name} must be between {low:,} and {high:,}, not {shown}.")


def require_choice(name: str, value: str, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise CCEError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = get_close_matches(typed, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def some_of(names: Iterable[str], shown: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def reworded(message: str, controls: Mapping[str, str]) -> str:
    """The engine names an option by its flag. A host gives the words for its own control of each, such as a field."""
    return re.sub(r"(?<![\w-])--[a-z][a-z-]*", lambda flag: controls.get(flag[0], flag[0]), message)
