"""The paper's kind of table, from whichever cells have finished, as JSON, CSV, Markdown and HTML."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict
from urllib.parse import quote

from ...auditing.pages import render
from ...files.outputs import write_json, write_text
from ...files.reading import read_json
from ...files.tables import csv_text
from ..sources import name_of
from .cells import THUMBNAILS, Cell, has_old_rules
from .plan_file import CONTROL, Published, SweepPlan

FORMAT_VERSION = 1
TABLES = ("table.json", "table.csv", "table.md", "table.html")
ARMS = ("base", "erased", "inverted", "one_vector", "unrelated_base", "unrelated_erased")
RATE_PARTS = ("value", "low", "high", "count")
PLAIN_COLUMNS = ("concept", "method", "verdict", "updates", "report", "error")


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
class Entry:
    text: str
    link: str = ""
    verdict: str = ""
    published: str = ""
    old_release: str = ""  # the release that judged it, if that had the old rules


@dataclass(frozen=True)
class Table:
    plan: SweepPlan
    folder: Path
    errors: Mapping[Path, str]  # by the cell's folder

    @cached_property
    def results(self) -> list[Result]:
        return [self._result(cell) for cell in self.plan.cells]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result["error"]]

    @cached_property
    def columns(self) -> dict[str, list[Result]]:
        methods = dict.fromkeys(cell.method for cell in self.plan.cells if cell.method != CONTROL)
        return {method: [result for result in self.results if result["method"] == method] for method in methods}

    @property
    def controls(self) -> list[Result]:
        return [result for result in self.results if result["method"] == CONTROL]

    @property
    def caution(self) -> str:
        releases = sorted({self._old_release(result) for result in self.results} - {""})
        if not releases:
            return ""
        return (
            f"Some cells were judged by CCE {' or '.join(releases)}, whose rules could give a false not-recovered. "
            "Run the sweep with --overwrite to redo any with that verdict."
        )

    @cached_property
    def _reports(self) -> dict[tuple[str, str], dict[str, Any]]:
        return {(cell.concept, cell.method): cell.report(self.folder) for cell in self.plan.cells}

    def _release(self, result: Result) -> str | None:
        return self._reports[result["concept"], result["method"]].get("cce_version")

    def _old_release(self, result: Result) -> str:
        release = self._release(result)
        return release if release and has_old_rules(release) else ""

    def _entry(self, result: Result) -> Entry:
        figures = _mean([result], ["erased", "inverted"], [result["published"]])
        if not (result["verdict"] and result["report"]):
            return Entry("failed" if result["error"] else "to do", published=figures.published)
        return Entry(figures.text, result["report"], result["verdict"], figures.published, self._old_release(result))

    def _result(self, cell: Cell) -> Result:
        folder = cell.folder(self.folder)
        facts = self._reports[cell.concept, cell.method]
        rates = {arm: facts.get("rates", {}).get(arm) for arm in ARMS}
        return {
            "concept": cell.concept,
            "kind": cell.audit["kind"],
            "method": cell.method,
            "verdict": facts.get("verdict"),
            "notes": facts.get("notes", []),
            "rates": {arm: rate and {part: rate[part] for part in RATE_PARTS} for arm, rate in rates.items()},
            "updates": (facts.get("search") or {}).get("effort", {}).get("updates"),
            "published": self.plan.published.get(cell.concept, {}).get(cell.method),
            "report": (folder / "report.html").relative_to(self.folder).as_posix() if facts else None,
            "error": self.errors.get(folder),
        }

    @cached_property
    def rows(self) -> list[list[Entry]]:
        """The header, a row for each concept, the averages, and the unrelated prompts."""
        across = list(zip(*self.columns.values(), strict=True))
        bases = [next((result for result in row if result["rates"]["base"]), row[0]) for row in across]
        published = [self.plan.published[base["concept"]].get("base") for base in bases]
        rows = [[Entry("Concept"), Entry("Base"), *map(Entry, self.columns)]]
        for base, figure, row in zip(bases, published, across, strict=True):
            rows.append([Entry(base["concept"]), _mean([base], ["base"], [figure]), *map(self._entry, row)])
        averages = (
            _mean(column, ["erased", "inverted"], [result["published"] for result in column])
            for column in self.columns.values()
        )
        rows.append([Entry("Average"), _mean(bases, ["base"], published), *averages])
        unrelated = (_mean(column, ["unrelated_erased"]) for column in self.columns.values())
        return [*rows, [Entry("Unrelated"), _mean(bases, ["unrelated_base"]), *unrelated]]

    def markdown(self) -> str:
        lines = [f"| {' | '.join(map(_markdown, row))} |" for row in self.rows]
        lines.insert(1, "|---" * len(self.rows[0]) + "|")
        for control in self.controls:
            lines.append(f"\nControl, {_markdown(Entry(control['concept']))}: {_markdown(self._entry(control))}")
        if self.caution:
            lines.append(f"\n{self.caution}")
        return "\n".join([*lines, ""])

    def _csv_rows(self) -> Iterable[list[object]]:
        rate_columns = (f"{arm}_{part}" for arm in ARMS for part in RATE_PARTS)
        yield [*PLAIN_COLUMNS, *rate_columns, "published_erased", "published_inverted", "cce_version"]
        for result in self.results:
            rates = ((result["rates"][arm] or {}).get(part) for arm in ARMS for part in RATE_PARTS)
            published: Sequence[object] = result["published"] if isinstance(result["published"], list) else [None, None]
            yield [*map(result.get, PLAIN_COLUMNS), *rates, *published, self._release(result)]

    def _page(self, about: dict[str, Any]) -> str:
        finished = (control["report"] for control in self.controls if control["report"])
        thumbnails = {report: read_json((self.folder / report).with_name(THUMBNAILS)) for report in finished}
        controls = [(control, self._entry(control)) for control in self.controls]
        return render(
            "table.html", **about, rows=self.rows, failures=self.failures, controls=controls, thumbnails=thumbnails
        )

    def write(self) -> None:
        plan = self.plan
        about = {"title": plan.title, "model": name_of(plan.model), "is_trial": plan.is_trial, "caution": self.caution}
        averages = {method: {arm: _average(column, arm) for arm in ARMS} for method, column in self.columns.items()}
        cells = [{**result, "cce_version": self._release(result)} for result in self.results]
        facts = {"format_version": FORMAT_VERSION, **about, "cells": cells, "averages": averages}
        write_json(self.folder / TABLES[0], facts, overwrite=True)
        for name, text in zip(
            TABLES[1:], (csv_text(self._csv_rows()), self.markdown(), self._page(about)), strict=True
        ):
            write_text(self.folder / name, text, overwrite=True)


def _markdown(entry: Entry) -> str:
    text = re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(entry.text.split()))
    if entry.link:
        text = f"[{text}]({quote(entry.link)})"
    if entry.verdict not in ("", "recovered"):
        text += f" {entry.verdict}"
    if entry.old_release:
        text += f" (judged by CCE {entry.old_release})"
    return f"{text} (paper: {entry.published})" if entry.published else text


def _average(results: list[Result], arm: str) -> float | None:
    values = [rate["value"] for result in results if (rate := result["rates"][arm])]
    return fmean(values) if values else None


def _percentage(results: list[Result], arm: str) -> str:
    mean = _average(results, arm)
    if mean is None:
        return "none"
    text = f"{100 * mean:.1f}".removesuffix(".0")
    counted = sum(1 for result in results if result["rates"][arm])
    return text if counted == len(results) else f"{text} ({counted} of {len(results)})"


def _mean(results: list[Result], arms: list[str], published: Sequence[Published | None] = (None,)) -> Entry:
    """The arms' mean percentages, with the published ones only if every cell has some."""
    text = " / ".join(_percentage(results, arm) for arm in arms)
    figures = [figure if isinstance(figure, list) else [figure] for figure in published if figure is not None]
    if len(figures) < len(published):
        return Entry(text)
    return Entry(text, published=" / ".join(f"{fmean(column):.1f}" for column in zip(*figures, strict=True)))
