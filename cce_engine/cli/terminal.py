"""What the command shows while it works."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from ..core.printing import printable
from ..core.progress import Progress, Throttle, Update

BAR = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}{postfix}]"


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), sys.stderr)


@contextmanager
def messages_shown() -> Iterator[None]:
    log, handler = logging.getLogger("cce"), _AboveBars()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """One bar, with the engine's messages above it. A log file gets a line every half minute."""
    throttle, interval = Throttle(), 0.1 if sys.stderr.isatty() else 30
    bar: Any = None
    shown_from = time.monotonic() + 0.5  # a short command needs none

    def show(update: Update) -> None:
        nonlocal bar
        if (status := throttle.status(update)) and time.monotonic() > shown_from:
            if bar is None:
                bar = stack.enter_context(tqdm(total=1, leave=False, mininterval=interval, miniters=0, bar_format=BAR))
            details = [f"{status['left']} left"] if status["left"] else []
            details += [] if update.loss is None else [f"loss {update.loss:.4f}"]
            bar.set_description_str(update.phase, refresh=False)
            bar.set_postfix_str(", ".join(details), refresh=False)
            bar.n = status["share"]
            bar.update(0)

    with ExitStack() as stack, messages_shown():
        yield show


def describe(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    """Nested facts as lines of text, with any control characters from a file's header escaped."""
    for name, value in facts.items():
        if isinstance(value, dict):
            yield f"{indent}{printable(name)}:"
            yield from describe(value, indent + "  ")
        elif value is not None:
            yield f"{indent}{printable(name)}: {printable(f'{value:.4g}' if isinstance(value, float) else str(value))}"
