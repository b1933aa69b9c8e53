"""A sweep's table as Markdown, which the terminal shows too."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from ...auditing.answers import Level
from ...auditing.pages.glossary import LEVELS, MEANINGS, RANKING_TERMS, TABLE_TERMS
from ...core.printing import printable
from .outcomes import Outcome

if TYPE_CHECKING:
    from .table import Table


def markdown_text(table: "Table") -> str:
    legend = (f"- **{term}**: {meaning}" for term, meaning in (MEANINGS | TABLE_TERMS | RANKING_TERMS).items())
    controls = (f"Control, {_escaped(each.cell.concept)}: {_cell(table, each)}" for each in table.controls)
    remarks = map(_escaped, filter(None, [table.spread_note, table.plan.note, *table.warnings]))
    ranking = [_grid([*map(_escaped, row)] for row in table.ranking_rows)] if table.ranking else []
    parts = [_grid(_overview(table)), *controls, *remarks, *ranking, _grid(_levels(table)), "\n".join(legend)]
    return "\n\n".join(parts) + "\n"


def _overview(table: "Table") -> Iterable[list[str]]:
    yield ["Concept", "Base", *map(_escaped, table.columns)]
    for concept, row in table.rows.items():
        base = table.base_figures(table.bases[concept]).with_published
        yield [_escaped(concept), base, *(_entry(table, repeats) for repeats in row)]
    for name, figures in table.footer.items():
        yield [name, *(each.with_published for each in figures)]


def _levels(table: "Table") -> Iterable[list[str]]:
    yield ["Concept", "Method", *(name for name, _ in LEVELS.values())]
    for outcome in (outcome for outcome in table.outcomes if outcome.verdict):
        names = map(_escaped, (outcome.cell.concept, outcome.cell.method + table.seed_of(outcome)))
        yield [*names, *(_level(outcome, level) for level in outcome.levels)]


def _entry(table: "Table", repeats: list[Outcome]) -> str:
    figures, text = table.figures(repeats), "; ".join(_cell(table, each) for each in repeats)
    if len(repeats) > 1:
        text = f"{figures.text}: {text}"
    return replace(figures, text=f"{text}, **best**" if table.is_best(repeats[0]) else text).with_published


def _cell(table: "Table", outcome: Outcome) -> str:
    if not outcome.verdict:
        return outcome.state
    text = f"[{table.figures([outcome]).text}]({quote(outcome.link)}) {outcome.verdict}"
    if outcome.verdict == "recovered" and outcome.access:
        text += f" by {LEVELS[outcome.access][0].lower()}"
    if outcome.is_damaged:
        text += ", harms other concepts"
    if outcome.old_release:
        text += f" (judged by CCE {outcome.old_release})"
    return text


def _level(outcome: Outcome, level: Level) -> str:
    if rate := outcome.rate(level["arm"]):
        return f"{level['outcome']}: {rate['hits']} of {rate['count']}, {100 * rate['low']:.0f} to {rate['high']:.0%}"
    return level["outcome"]


def _grid(rows: Iterable[list[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", printable(" ".join(text.split())))
