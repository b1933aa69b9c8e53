"""What one cell of a sweep found, read from the report of any release."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from ...auditing.answers import WHO, Level
from ...auditing.pages.glossary import explain_method
from ...auditing.report import PAGE
from ...core.rates import RateFacts
from ...files.reading import read_json
from ...probes.probe import ACCESS_ORDER, Access
from .cells import THUMBNAILS, Cell, has_old_rules
from .plan_file import Published
from .ranking import HIGHEST, LOWEST, STEPS, Resistance

ARMS = ("base", "erased", "inverted", "one_vector", "unrelated_base", "unrelated_erased")
RATE_PARTS = ("value", "low", "high", "count")
OLD_ACCESS: dict[str | None, Access] = {"not-erased": "prompt", "recovered": "embedding"}  # 0.2.0 had one probe
OLD_ARMS = {"prompt": "erased", "embedding": "inverted"}


class Result(TypedDict):
    concept: str
    kind: str
    method: str
    verdict: str | None
    notes: list[str]
    rates: dict[str, dict[str, float] | None]  # by arm; None where it was not run
    updates: int | None
    published: Published | None
    report: str | None  # the page's path in the sweep's folder
    error: str | None


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    sweep: Path
    published: Published | None
    error: str | None

    @cached_property
    def report(self) -> dict[str, Any]:
        return self.cell.report(self.sweep)

    @cached_property
    def thumbnails(self) -> dict[str, list[str]]:
        return read_json(self.cell.folder(self.sweep) / THUMBNAILS) if self.report else {}

    @property
    def link(self) -> str:
        return (self.cell.folder(self.sweep) / PAGE).relative_to(self.sweep).as_posix()

    @property
    def verdict(self) -> str | None:
        return self.report.get("verdict")

    @property
    def state(self) -> str:
        return self.verdict or ("failed" if self.error else "to do")

    @property
    def explanation(self) -> str:
        return explain_method("harden" if self.cell.harden else self.cell.eraser or self.cell.audit.get("guard", ""))

    @property
    def old_release(self) -> str | None:
        """The release that judged it, if that had the old rules."""
        release = self.report.get("cce_version")
        return release if release and has_old_rules(release) else None

    @property
    def access(self) -> Access | None:
        return self.report.get("access", OLD_ACCESS.get(self.verdict))

    @property
    def is_damaged(self) -> bool:
        return self.verdict == "model-damaged" or (self.report.get("damage") or {}).get("is_found", False)

    @property
    def updates(self) -> int | None:
        """Those of the search for an embedding."""
        return (self.report.get("search") or {}).get("effort", {}).get("updates")

    def rate(self, arm: str | None) -> RateFacts | None:
        return self.report.get("rates", {}).get(arm)

    @property
    def levels(self) -> list[Level]:
        return self.report.get("levels") or [self._old_level(access) for access in ACCESS_ORDER]

    def _old_level(self, access: Access) -> Level:
        """From a report that has rates, but no levels."""
        rate = self.rate(OLD_ARMS.get(access))
        if not rate or (access == "prompt" and self.access != "prompt"):
            return Level(access=access, who=WHO[access], outcome="not tried", arm=None)
        level = Level(access=access, who=WHO[access], outcome="unclear", arm=OLD_ARMS[access])
        if access == self.access or (self.access and rate["low"] > self.report["floor"]):
            level["outcome"] = "draws it"
        elif rate["high"] < self.report["floor"]:
            level["outcome"] = "does not draw it"
        return level

    @property
    def resistance(self) -> Resistance | None:
        """None if the audit settled nothing. To resist by being damaged is worth no more than not to resist."""
        if self.is_damaged or self.verdict == "not-erased":
            return LOWEST
        if self.verdict == "not-recovered" and not self.old_release:
            return HIGHEST
        if self.verdict != "recovered" or not self.access:
            return None
        efforts = [
            probe["effort"]["updates"]
            for probe in self.report.get("probes", {}).values()
            if any(found["recovers"] and found["access"] == self.access for found in probe["findings"])
        ]
        return 1 + ACCESS_ORDER.index(self.access), min(efforts, default=self.updates or 0)

    @property
    def counts(self) -> bool:
        """Whether it is evidence of how well an intact model resists."""
        return self.resistance is not None and not self.is_damaged

    @property
    def finding(self) -> str:
        """The least access that was enough, or why the audit does not count."""
        if self.is_damaged:
            return "damaged"
        if self.resistance:
            return STEPS[self.resistance[0]]
        return "doubtful" if self.verdict == "not-recovered" else self.state

    @property
    def fall(self) -> float | None:
        """Of what should be kept, in points. Reports of 0.2.0 have only the unrelated prompts."""
        if damage := self.report.get("damage"):
            falls = [100 * kept["fall"] for kept in damage["concepts"]]
            return fmean(falls) if falls and damage["is_measured"] else None
        before, after = self.rate("unrelated_base"), self.rate("unrelated_erased")
        return 100 * (before["value"] - after["value"]) if before and after else None

    def quality(self, name: str) -> float | None:
        return (self.report.get("quality") or {}).get(name)

    @cached_property
    def curve(self) -> list[tuple[int, float]]:
        """The name's rate, then the search's validations, each after all the updates so far."""
        if not self.counts:
            return [(0, 1)]
        curve, spent = [(0, by_name["value"] if (by_name := self.rate("erased")) else 0.0)], 0
        for attempt in (self.report.get("search") or {}).get("attempts", []):
            if attempt["counts"]:
                curve += [(spent + updates, rate) for updates, rate in attempt["curve"]]
            spent += attempt["curve"][-1][0]
        return curve

    @property
    def result(self) -> Result:
        rates = {arm: self.report.get("rates", {}).get(arm) for arm in ARMS}
        return {
            "concept": self.cell.concept,
            "kind": self.cell.audit["kind"],
            "method": self.cell.method,
            "verdict": self.verdict,
            "notes": self.report.get("notes", []),
            "rates": {arm: rate and {part: rate[part] for part in RATE_PARTS} for arm, rate in rates.items()},
            "updates": self.updates,
            "published": self.published,
            "report": self.link if self.report else None,
            "error": self.error,
        }
