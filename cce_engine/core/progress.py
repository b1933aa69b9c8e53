"""How long work reports to its host. A host cancels by raising from its callback."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

REPORT_SECONDS = 0.2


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


def without_previews(progress: Progress) -> Progress:
    return lambda update: progress(replace(update, preview=None))


class Reporter:
    """Thins updates out for a display in another process, and adds the time left in the phase."""

    def __init__(self) -> None:
        self._last = Update("", 0, 0)
        self._phase_start = (0.0, 0)  # a time, and how much was done then
        self._reported_at = 0.0

    def news(self, update: Update) -> dict[str, Any] | None:
        last, self._last, now = self._last, update, time.monotonic()
        if is_new := update.phase != last.phase or update.done < last.done:
            self._phase_start = now, update.done
        matters = is_new or update.loss != last.loss or update.preview is not None or update.done == update.total
        if not matters and now - self._reported_at < REPORT_SECONDS:
            return None
        self._reported_at, (started, first) = now, self._phase_start
        is_under_way = first < update.done < update.total
        left = (
            duration((now - started) * (update.total - update.done) / (update.done - first)) if is_under_way else None
        )
        return {"phase": update.phase, "done": update.done, "total": update.total, "loss": update.loss, "left": left}


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
