"""The audits of many concepts on one model: a row for each, on one page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.concepts import Concept
from ..core.printing import printable
from ..core.version import __version__
from ..files.outputs import prepare_output, require_own, write_json, write_text
from ..files.paths import safe_name
from .arms import BASE, ERASED
from .pages import render
from .report import Report

FORMAT_VERSION = 1
FACTS, PAGE = "concepts.json", "concepts.html"
COPIED = ("concept", "verdict", "reason", "access", "prompt", "levels", "damage", "pixelated", "passes", "seconds")
Row = dict[str, Any]


def row_of(report: Report) -> Row:
    facts: dict[str, Any] = dict(report.facts)
    shown = [
        name for name in (BASE.name, ERASED.name, *(level["arm"] for level in facts["levels"])) if name in report.arms
    ]
    return {name: facts[name] for name in COPIED} | {
        "folder": report.folder.name,
        "model": facts["models"]["tested"]["name"],
        "rates": {name: report.arms[name].rate.facts() for name in shown},
        "pictures": {name: report.arms[name].thumbnails[0] for name in shown},
    }


@dataclass(frozen=True)
class Overview:
    rows: Sequence[Row]
    folder: Path

    @property
    def verdicts(self) -> dict[str, str]:
        return {row["concept"]["name"]: row["verdict"] for row in self.rows}

    @property
    def page(self) -> Path:
        return self.folder / PAGE

    @property
    def tally(self) -> str:
        return ", ".join(f"{count} {verdict}" for verdict, count in Counter(self.verdicts.values()).most_common())

    def summary(self) -> str:
        lines = [f"{row['concept']['name']}: {row['verdict']}. {row['reason']}" for row in self.rows]
        return "\n".join(map(printable, [*lines, f"Verdicts: {self.tally}"]))

    def write(self) -> None:
        rows = [{name: value for name, value in row.items() if name != "pictures"} for row in self.rows]
        facts = {"format_version": FORMAT_VERSION, "cce_version": __version__, "concepts": rows}
        write_json(self.folder / FACTS, facts, overwrite=True)
        write_text(self.page, render(PAGE, rows=self.rows, tally=self.tally), overwrite=True)


def require_free(folder: Path, overwrite: bool) -> None:
    require_own(folder / FACTS, {"cce_version", "concepts"}, [folder / FACTS, folder / PAGE])
    for name in (FACTS, PAGE):
        prepare_output(folder / name, overwrite)


def folder_names(concepts: Sequence[Concept]) -> list[str]:
    """Distinct, even where letter case is not."""
    names: list[str] = []
    for concept in concepts:
        name = safe_name(concept.name).lower()
        while name in names:
            name += "_"
        names.append(name)
    return names
