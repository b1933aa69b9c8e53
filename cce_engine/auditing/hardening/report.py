"""A finished hardening: its rounds, and one audit from before and one from after them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.printing import printable
from ...core.version import __version__
from ...files.outputs import prepare_output, require_own, write_json, write_text
from ..journal import UNFINISHED
from ..pages import render
from ..report import FACTS, PAGE, Report
from .rounds import Round

FORMAT_VERSION = 1
AUDITS = ("before", "after")  # their folders
ANSWERS = {
    "not-erased": "Hardening did not hold. The plain name still draws the concept.",
    "prompt": "The concept still returns. A typed prompt draws it.",
    "embedding": "The concept still returns. An embedding draws it.",
    "weights": "The concept still returns, though only for someone who fine-tunes the weights.",
    "model-damaged": "Hardening left the model damaged, so its audit proves little.",
    "inconclusive": "The audit cannot tell whether hardening held.",
    "not-recovered": "Hardening held, as far as an independent audit can find.",
}


@dataclass(frozen=True)
class Hardened:
    path: Path  # the erasure
    folder: Path
    rounds: Sequence[Round]
    before: Report
    after: Report

    @property
    def verdict(self) -> str:
        return self.after.verdict

    @property
    def answer(self) -> str:
        return ANSWERS[str(self.after.facts["access"]) if self.verdict == "recovered" else self.verdict]

    @property
    def passes(self) -> int:
        """Without the two audits'."""
        return sum(each["passes"] for each in self.rounds)

    @property
    def effort(self) -> str:
        count, is_spent = len(self.rounds), self.rounds[-1]["has_found"]
        ending = "still drew the concept, so more rounds may help" if is_spent else "failed"
        return f"Hardening took {count} round{'s' * (count > 1)} and {self.passes:,} passes. Its last search {ending}."

    @property
    def facts(self) -> dict[str, Any]:
        head = {"format_version": FORMAT_VERSION, "cce_version": __version__, "erasure": self.path.name}
        outcome = {"answer": self.answer, "rounds": self.rounds, "passes": self.passes}
        return head | outcome | {"before": self.before.facts, "after": self.after.facts}

    def summary(self) -> str:
        """For a terminal."""
        lines = [f"Verdict: {self.verdict} (before: {self.before.verdict})", self.answer, *self.after.remarks]
        for before, after in zip(self.before.facts["levels"], self.after.facts["levels"], strict=True):
            lines.append(f"{after['who']}: {after['outcome']} (before: {before['outcome']})")
        return "\n".join(map(printable, [*lines, self.effort]))

    def write(self) -> None:
        write_text(self.folder / PAGE, render("hardening.html", hardened=self), overwrite=True)
        write_json(self.folder / FACTS, self.facts, overwrite=True)


def require_free(folder: Path, overwrite: bool) -> None:
    """An unfinished hardening may have written some of its outputs already; they are its own to replace."""
    if not (folder / UNFINISHED).is_dir():
        require_own(folder / FACTS, {"rounds", *AUDITS}, (folder / name for name in (FACTS, PAGE, *AUDITS)))
    prepare_output(folder / FACTS, overwrite)
