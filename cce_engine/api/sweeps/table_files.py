"""Writing a sweep's table as JSON, CSV, Markdown and HTML, and its files for a paper."""

import logging
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...auditing.pages import render
from ...auditing.pages.glossary import RANKING_TERMS, TABLE_TERMS
from ...core.errors import first_line
from ...files.outputs import write_json, write_text
from ...files.tables import csv_text
from ...probes.probe import ACCESS_ORDER
from ..sources import name_of
from .latex import latex_text
from .outcomes import ARMS, RATE_PARTS, Outcome
from .table import Table, share_of, spread

FORMAT_VERSION = 1
AS_JSON, AS_CSV, AS_MARKDOWN, AS_HTML = TABLES = ("table.json", "table.csv", "table.md", "table.html")
FIRST_COLUMNS = ("concept", "method", "verdict", "updates", "report", "error")
LATER_COLUMNS = ("cce_version", "access", "is_damaged", "is_best")
LEVEL_PARTS = ("outcome", *RATE_PARTS, "hits")
QUALITY_PARTS = ("distance", "clip_base", "clip_tested")
AS_LATEX, FIGURES, FIGURE_FORMATS = "table.tex", ("grid", "effort", "damage"), ("pdf", "svg")
FOR_PAPER = (AS_LATEX, *(f"{figure}.{ending}" for figure in FIGURES for ending in FIGURE_FORMATS))
SIGNATURE = "Written by cce sweep, which replaces this file on each run"
log = logging.getLogger("cce")


def write_table(table: Table) -> None:
    plan = table.plan
    about = {"title": plan.title, "note": plan.note, "model": name_of(plan.model), "is_trial": plan.is_trial}
    cells = [_cell_facts(table, outcome) for outcome in table.outcomes]
    spreads = {name: {arm: spread(column, share_of(arm)) for arm in ARMS} for name, column in table.columns.items()}
    averages = {name: {arm: mean for arm, (mean, _) in arms.items()} for name, arms in spreads.items()}
    facts: dict[str, Any] = {"caution": table.caution, "warnings": table.warnings, "cells": cells, "averages": averages}
    facts |= {
        "seeds": plan.seeds,
        "deviations": {name: {arm: each for arm, (_, each) in arms.items()} for name, arms in spreads.items()},
        "ranking": [asdict(standing) for standing in table.ranking],
    }
    write_json(table.folder / AS_JSON, {"format_version": FORMAT_VERSION} | about | facts, overwrite=True)
    write_text(table.folder / AS_CSV, csv_text(_csv_rows(cells)), overwrite=True)
    write_text(table.folder / AS_MARKDOWN, table.markdown(), overwrite=True)
    page = render(AS_HTML, **about, table=table, legend=TABLE_TERMS | RANKING_TERMS)
    write_text(table.folder / AS_HTML, page, overwrite=True)


def own_paper_files(folder: Path) -> list[Path]:
    paths = (folder / name for name in FOR_PAPER)
    return [path for path in paths if path.is_file() and SIGNATURE.encode() in path.read_bytes()]


def write_for_paper(table: Table) -> None:
    """The sweep's own files are gone by now. Any other of such a name stays, and is no reason to stop."""
    free = []
    for path in (table.folder / name for name in FOR_PAPER):
        if path.exists() or path.is_symlink():
            log.warning("%s is not the sweep's own, so it stays as it is. Move it away to get the sweep's.", path)
        else:
            free.append(path)
    if table.folder / AS_LATEX in free:
        write_text(table.folder / AS_LATEX, latex_text(table, SIGNATURE))
    try:
        from .plots import write_figure
    except ImportError as error:
        advice = "Run `pip install matplotlib`, then the same sweep, which redoes no cell."
        log.warning("The grid and the plots are an optional extra (%s). %s", first_line(error), advice)
        return
    for figure in FIGURES:
        if paths := [path for path in free if path.stem == figure]:
            write_figure(table, paths, SIGNATURE)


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
        "seed": outcome.cell.seed,
        "fall": outcome.fall,
        **{part: outcome.quality(part) for part in QUALITY_PARTS},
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
        **{name: cell[name] for name in ("seed", "fall", *QUALITY_PARTS)},
    }
