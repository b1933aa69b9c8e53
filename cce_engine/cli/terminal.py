"""What the command shows while it works."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from ..core.progress import Progress, Update

BAR = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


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
    """One bar for the current phase, with the engine's messages above it. A log file gets a line every half minute."""
    bar: Any = None
    interval = 0.1 if sys.stderr.isatty() else 30

    def show(update: Update) -> None:
        nonlocal bar
        if bar is None or bar.disable or bar.desc != update.phase or update.done < bar.n:
            close()
            bar = tqdm(
                desc=update.phase, total=update.total, leave=False, delay=0.5, mininterval=interval, bar_format=BAR
            )
        if update.loss is not None:
            bar.set_postfix(loss=f"{update.loss:.4f}", refresh=False)
        bar.update(update.done - bar.n)
        if update.done == update.total:
            close()

    def close() -> None:
        if bar is not None:
            bar.close()

    try:
        with messages_shown():
            yield show
    finally:
        close()


def describe(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    """Nested facts as lines of text, with any control characters from a file's header escaped."""
    for name, value in facts.items():
        if isinstance(value, dict):
            yield f"{indent}{printable(name)}:"
            yield from describe(value, indent + "  ")
        elif value is not None:
            yield f"{indent}{printable(name)}: {printable(f'{value:.4g}' if isinstance(value, float) else str(value))}"


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
