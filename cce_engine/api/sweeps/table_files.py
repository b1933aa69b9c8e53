"""Writing a sweep's table as JSON, CSV, Markdown and HTML."""

from collections.abc import Iterable
from typing import Any

from ...auditing.pages import render
from ...auditing.pages.glossary import TABLE_TERMS
from ...files.outputs import write_json, write_text
from ...files.tables import csv_text
from ...probes.probe import ACCESS_ORDER
from ..sources import name_of
from .outcomes import ARMS, RATE_PARTS, Outcome
from .table import Table, average

FORMAT_VERSION = 1
AS_JSON, AS_CSV, AS_MARKDOWN, AS_HTML = TABLES = ("table.json", "table.csv", "table.md", "table.html")
FIRST_COLUMNS = ("concept", "method", "verdict", "updates", "report", "error")
LATER_COLUMNS = ("cce_version", "access", "is_damaged", "is_best")
LEVEL_PARTS = ("outcome", *RATE_PARTS, "hits")


def write_table(table: Table) -> None:
    plan = table.plan
    about = {"title": plan.title, "note": plan.note, "model": name_of(plan.model), "is_trial": plan.is_trial}
    cells = [_cell_facts(table, outcome) for outcome in table.outcomes]
    averages = {method: {arm: average(column, arm) for arm in ARMS} for method, column in table.columns.items()}
    facts = {"caution": table.caution, "warnings": table.warnings, "cells": cells, "averages": averages}
    write_json(table.folder / AS_JSON, {"format_version": FORMAT_VERSION} | about | facts, overwrite=True)
    write_text(table.folder / AS_CSV, csv_text(_csv_rows(cells)), overwrite=True)
    write_text(table.folder / AS_MARKDOWN, table.markdown(), overwrite=True)
    write_text(table.folder / AS_HTML, render(AS_HTML, **about, table=table, legend=TABLE_TERMS), overwrite=True)


def _cell_facts(table: Table, outcome: Outcome) -> dict[str, Any]:
    levels = {}
    for level in outcome.levels:
        facts = {**level, **(outcome.rate(level["arm"]) or {})}
        levels[level["access"]] = {part: facts.get(part) for part in LEVEL_PARTS}
    return {
        **outcome.result,
        "cce_version": outcome.report.get("cce_version"),
        "access": outcome.access,
        "is_damaged": outcome.is_damaged,
        "is_best": table.is_best(outcome),
        "levels": levels,
    }


def _csv_rows(cells: list[dict[str, Any]]) -> Iterable[Iterable[object]]:
    rows = [_csv_row(cell) for cell in cells]
    return [rows[0].keys(), *(row.values() for row in rows)]


def _csv_row(cell: dict[str, Any]) -> dict[str, object]:
    """New columns go last, for those who read them by position."""
    erased, inverted = cell["published"] or (None, None)
    return {
        **{name: cell[name] for name in FIRST_COLUMNS},
        **{f"{arm}_{part}": (cell["rates"][arm] or {}).get(part) for arm in ARMS for part in RATE_PARTS},
        "published_erased": erased,
        "published_inverted": inverted,
        **{name: cell[name] for name in LATER_COLUMNS},
        **{f"{access}_{part}": cell["levels"][access][part] for access in ACCESS_ORDER for part in LEVEL_PARTS},
    }
