"""How long work reports to its host. A host cancels by raising from its callback."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from torch import Tensor

REPORT_SECONDS = 0.2


@dataclass(frozen=True)
class Overall:
    """Where a job of many phases stands as a whole."""

    share: float
    left: str | None  # the time, in words
    finding: str | None = None  # what is known already


@dataclass(frozen=True)
class Update:
    phase: str
    done: int
    total: int
    loss: float | None = None
    preview: Tensor | None = None  # uint8 [3, height, width]
    overall: Overall | None = None


Progress = Callable[[Update], None]


def silent(update: Update) -> None:
    """The progress callback that shows nothing."""


def without_previews(progress: Progress) -> Progress:
    return lambda update: progress(replace(update, preview=None))


class Status(TypedDict):
    phase: str
    done: int
    total: int
    loss: float | None
    share: float  # for the bar: of the whole job where that is known, and else of the phase
    left: str | None
    finding: str | None


class Throttle:
    """Thins updates out for a display in another process, and adds the time left."""

    def __init__(self) -> None:
        self._last = Update("", 0, 0)
        self._phase_start = (0.0, 0)  # a time, and how much was done then
        self._reported_at = 0.0

    def status(self, update: Update) -> Status | None:
        last, now = self._last, time.monotonic()
        self._last = update
        if is_new := update.phase != last.phase or update.done < last.done:
            self._phase_start = now, update.done
        matters = is_new or update.loss != last.loss or update.preview is not None or update.done == update.total
        if not matters and now - self._reported_at < REPORT_SECONDS:
            return None
        self._reported_at = now
        overall = update.overall or Overall(update.done / update.total, self._left_in_phase(update, now))
        return Status(
            phase=update.phase,
            done=update.done,
            total=update.total,
            loss=update.loss,
            share=overall.share,
            left=overall.left,
            finding=overall.finding,
        )

    def _left_in_phase(self, update: Update, now: float) -> str | None:
        started, first = self._phase_start
        if not first < update.done < update.total:
            return None
        return duration((now - started) * (update.total - update.done) / (update.done - first))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
