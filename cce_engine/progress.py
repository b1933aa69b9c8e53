"""How long work reports to its host. A host cancels by raising from its callback."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Update:
    phase: str
    done: int
    total: int
    loss: float | None = None
    preview: Tensor | None = None  # uint8 [3, height, width]


Progress = Callable[[Update], None]


def silent(update: Update) -> None:
    """The progress callback that shows nothing."""


class TimeLeft:
    """For the current phase, from its pace so far."""

    def __init__(self) -> None:
        self._last = Update("", 0, 0)
        self._start = (0.0, 0)

    def after(self, update: Update) -> str | None:
        if update.phase != self._last.phase or update.done < self._last.done:
            self._start = time.monotonic(), update.done
        self._last, (started, first) = update, self._start
        if not first < update.done < update.total:
            return None
        return duration((time.monotonic() - started) * (update.total - update.done) / (update.done - first))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
