"""A sweep's table as Markdown, which the terminal shows too."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import quote

from ...auditing.answers import Level
from ...auditing.pages.glossary import LEVELS, MEANINGS, TABLE_TERMS
from ...core.printing import printable
from .outcomes import Outcome

if TYPE_CHECKING:
    from .table import Figures, Table


def markdown_text(table: "Table") -> str:
    legend = (f"- **{term}**: {meaning}" for term, meaning in (MEANINGS | TABLE_TERMS).items())
    controls = (f"Control, {_escaped(each.cell.concept)}: {_cell(table, each)}" for each in table.controls)
    remarks = map(_escaped, filter(None, [table.plan.note, *table.warnings]))
    return "\n\n".join([_grid(_overview(table)), *controls, *remarks, _grid(_levels(table)), "\n".join(legend)]) + "\n"


def _overview(table: "Table") -> Iterable[list[str]]:
    yield ["Concept", "Base", *map(_escaped, table.columns)]
    for base, (concept, row) in zip(table.bases, table.rows.items(), strict=True):
        yield [_escaped(concept), _figures(table.base_figures([base])), *(_cell(table, each) for each in row)]
    for name, figures in table.footer.items():
        yield [name, *map(_figures, figures)]


def _levels(table: "Table") -> Iterable[list[str]]:
    yield ["Concept", "Method", *(name for name, _ in LEVELS.values())]
    for outcome in (outcome for outcome in table.outcomes if outcome.verdict):
        names = map(_escaped, (outcome.cell.concept, outcome.cell.method))
        yield [*names, *(_level(outcome, level) for level in outcome.levels)]


def _cell(table: "Table", outcome: Outcome) -> str:
    figures = table.figures([outcome])
    if not outcome.verdict:
        return outcome.state + _published(figures)
    text = f"[{figures.text}]({quote(outcome.link)}) {outcome.verdict}"
    if outcome.verdict == "recovered" and outcome.access:
        text += f" by {LEVELS[outcome.access][0].lower()}"
    if outcome.is_damaged:
        text += ", harms other concepts"
    if table.is_best(outcome):
        text += ", **best**"
    if outcome.old_release:
        text += f" (judged by CCE {outcome.old_release})"
    return text + _published(figures)


def _level(outcome: Outcome, level: Level) -> str:
    if rate := outcome.rate(level["arm"]):
        return f"{level['outcome']}: {rate['hits']} of {rate['count']}, {100 * rate['low']:.0f} to {rate['high']:.0%}"
    return level["outcome"]


def _figures(figures: "Figures") -> str:
    return figures.text + _published(figures)


def _published(figures: "Figures") -> str:
    return f" (paper: {figures.published})" if figures.published else ""


def _grid(rows: Iterable[list[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", printable(" ".join(text.split())))
