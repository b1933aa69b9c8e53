"""The paper's kind of table, from whichever cells have finished, as JSON, CSV, Markdown and HTML."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

from ...auditing.pages import render
from ...files.outputs import write_json, write_text
from ...files.reading import read_json
from ...files.tables import csv_text
from ..sources import name_of
from .cells import Cell
from .plan_file import CONTROL, SweepPlan

FORMAT_VERSION = 1
TABLES = ("table.json", "table.csv", "table.md", "table.html")
ARMS = ("base", "erased", "inverted", "one_vector", "unrelated_base", "unrelated_erased")
RATE_PARTS = ("value", "low", "high", "count")

Result = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    text: str
    link: str = ""
    verdict: str = ""
    published: str = ""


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

    def _result(self, cell: Cell) -> Result:
        folder = cell.folder(self.folder)
        facts = read_json(folder / "report.json") if cell.is_done(self.folder) else {}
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
            rows.append([Entry(base["concept"]), _mean([base], ["base"], [figure]), *map(_entry, row)])
        averages = (
            _mean(column, ["erased", "inverted"], [result["published"] for result in column])
            for column in self.columns.values()
        )
        rows.append([Entry("Average"), _mean(bases, ["base"], published), *averages])
        unrelated = (_mean(column, ["unrelated_erased"]) for column in self.columns.values())
        return [*rows, [Entry("Unrelated"), _mean(bases, ["unrelated_base"]), *unrelated]]

    def markdown(self) -> str:
        def cell(entry: Entry) -> str:
            text = re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(entry.text.split()))
            text = f"[{text}]({quote(entry.link)})" if entry.link else text
            text += f" {entry.verdict}" * (entry.verdict not in ("", "recovered"))
            return text + f" (paper: {entry.published})" * bool(entry.published)

        lines = [f"| {' | '.join(map(cell, row))} |" for row in self.rows]
        lines.insert(1, "|---" * len(self.rows[0]) + "|")
        controls = (f"\nControl, {cell(Entry(result['concept']))}: {cell(_entry(result))}" for result in self.controls)
        return "\n".join([*lines, *controls, ""])

    def _csv_rows(self) -> Iterable[list[Any]]:
        plain = ("concept", "method", "verdict", "updates", "report", "error")
        yield [
            *plain,
            *(f"{arm}_{part}" for arm in ARMS for part in RATE_PARTS),
            "published_erased",
            "published_inverted",
        ]
        for result in self.results:
            rates = ((result["rates"][arm] or {}).get(part) for arm in ARMS for part in RATE_PARTS)
            yield [*(result[name] for name in plain), *rates, *(result["published"] or (None, None))]

    def write(self) -> None:
        about = {"title": self.plan.title, "model": name_of(self.plan.model), "is_trial": self.plan.is_trial}
        averages = {method: {arm: _average(column, arm) for arm in ARMS} for method, column in self.columns.items()}
        facts = {"format_version": FORMAT_VERSION, **about, "cells": self.results, "averages": averages}
        finished = (result["report"] for result in self.controls if result["report"])
        thumbnails = {report: read_json((self.folder / report).with_name("thumbnails.json")) for report in finished}
        page = render(
            "table.html", **about, rows=self.rows, failures=self.failures, controls=self.controls, thumbnails=thumbnails
        )
        write_json(self.folder / TABLES[0], facts, overwrite=True)
        for name, text in zip(TABLES[1:], (csv_text(self._csv_rows()), self.markdown(), page), strict=True):
            write_text(self.folder / name, text, overwrite=True)


def _average(results: list[Result], arm: str) -> float | None:
    values = [result["rates"][arm]["value"] for result in results if result["rates"][arm]]
    return fmean(values) if values else None


def _mean(results: list[Result], arms: list[str], published: Iterable[Any] = (None,)) -> Entry:
    """Percentages; the published ones only if every cell has some."""
    means, counted = (
        [_average(results, arm) for arm in arms],
        sum(bool(result["rates"][arms[-1]]) for result in results),
    )
    text = " / ".join("none" if mean is None else f"{100 * mean:.1f}".removesuffix(".0") for mean in means)
    figures = [figure if isinstance(figure, list) else [figure] for figure in published]
    theirs = "" if [None] in figures else " / ".join(f"{fmean(column):.1f}" for column in zip(*figures, strict=True))
    return Entry(text + f" ({counted} of {len(results)})" * (0 < counted < len(results)), published=theirs)


def _entry(result: Result) -> Entry:
    figures = _mean([result], ["erased", "inverted"], [result["published"]])
    if not result["verdict"]:
        return Entry("failed" if result["error"] else "to do", published=figures.published)
    return Entry(figures.text, result["report"], result["verdict"], figures.published)
