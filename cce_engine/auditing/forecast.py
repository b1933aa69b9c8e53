"""One bar for a whole audit. It counts passes, and times the rest by those that are done."""

import logging
import time
from dataclasses import replace

from ..core.progress import Overall, Progress, Update, duration, without_previews
from .plan import QUICK_EXAMPLES, Plan
from .setup import Setup
from .verdict import SHOWN

TIMED_FROM = 100  # passes; the first ones include the device's warm-up
log = logging.getLogger("cce")


class Forecast:
    """A progress callback that adds the audit's overall position to each update."""

    def __init__(self, setup: Setup, progress: Progress) -> None:
        plan, tested = setup.plan, setup.tested
        self._progress = without_previews(progress) if plan.is_private else progress
        self._counter, self._started = tested.backbone.counter, time.monotonic()
        self._before = self._counter.passes
        self._finding: str | None = None
        self._least, self._most = expected_passes(setup)

    @property
    def passes(self) -> int:
        return round(self._counter.passes - self._before)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def announce(self, finding: str) -> None:
        self._finding = finding
        log.info("%s", finding)

    def __call__(self, update: Update) -> None:
        self._progress(replace(update, overall=self._overall()))

    def _overall(self) -> Overall:
        """The bar is for a short audit at first. If that runs out, it falls back to its place in a long one."""
        done = self.passes
        is_short = done < self._least
        left = None
        if TIMED_FROM < done < self._most:
            least, most = (duration((total - done) * self.seconds / done) for total in (self._least, self._most))
            left = f"{least} to {most}" if is_short else f"up to {most}"
        return Overall(min(done / (self._least if is_short else self._most), 0.99), left, self._finding)


def expected_passes(setup: Setup) -> tuple[float, float]:
    """If the concept comes back at once, and if it never does."""
    plan, tested = setup.plan, setup.tested
    pictures = [count * tested.passes_a_picture for count in _expected_pictures(plan)]
    searches = [probe.expected_passes(tested, plan.concept, plan.budget) for probe in plan.probes]
    return pictures[0] + sum(least for least, _ in searches), pictures[1] + sum(most for _, most in searches)


def _expected_pictures(plan: Plan) -> tuple[int, int]:
    """Outside the search: if its first attempt succeeds, and if none does."""
    scored = SHOWN if plan.stops_early else plan.most_pictures
    controls = 24 if plan.is_quick else round(5.5 * plan.control_pictures)  # damage, and the paper's further arms
    least = QUICK_EXAMPLES + 4 * scored + controls
    return least, least + 2 * scored + (320 if plan.is_quick else 2 * plan.control_pictures)
