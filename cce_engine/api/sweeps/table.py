"""The paper's kind of table, from whichever cells have finished: its rows, its averages and the best methods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from .markdown import markdown_text
from .outcomes import Outcome, Result
from .plan_file import CONTROL, Published, SweepPlan


@dataclass(frozen=True)
class Figures:
    text: str
    published: str = ""


@dataclass(frozen=True)
class Table:
    plan: SweepPlan
    folder: Path
    errors: Mapping[Path, str]  # by the cell's folder

    @cached_property
    def outcomes(self) -> list[Outcome]:
        published, folder = self.plan.published, self.folder
        return [
            Outcome(
                cell, folder, published.get(cell.concept, {}).get(cell.method), self.errors.get(cell.folder(folder))
            )
            for cell in self.plan.cells
        ]

    @property
    def results(self) -> list[Result]:
        return [outcome.result for outcome in self.outcomes]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result["error"]]

    @property
    def controls(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.cell.method == CONTROL]

    @cached_property
    def columns(self) -> dict[str, list[Outcome]]:
        methods = dict.fromkeys(cell.method for cell in self.plan.cells if cell.method != CONTROL)
        return {method: [each for each in self.outcomes if each.cell.method == method] for method in methods}

    @cached_property
    def rows(self) -> dict[str, Sequence[Outcome]]:
        return {row[0].cell.concept: row for row in zip(*self.columns.values(), strict=True)}

    @cached_property
    def bases(self) -> list[Outcome]:
        """For each row, a cell that has the base's rate, which they all share."""
        return [next((each for each in row if each.rate("base")), row[0]) for row in self.rows.values()]

    def is_best(self, outcome: Outcome) -> bool:
        """No method resisted more in its row, and at least one did worse."""
        if self.plan.is_trial or outcome.cell.method == CONTROL or not outcome.resistance:
            return False
        resistances = {each.resistance or (-1, 0) for each in self.rows[outcome.cell.concept] if each.verdict}
        return len(resistances) > 1 and outcome.resistance == max(resistances)

    def figures(self, outcomes: list[Outcome]) -> Figures:
        return _mean(outcomes, ["erased", "inverted"], [outcome.published for outcome in outcomes])

    def base_figures(self, bases: list[Outcome]) -> Figures:
        return _mean(bases, ["base"], [self.plan.published[base.cell.concept].get("base") for base in bases])

    @property
    def footer(self) -> dict[str, list[Figures]]:
        """Rows with figures for the base, then for each method."""
        columns = self.columns.values()
        wins = (f"{sum(map(self.is_best, column))} of {len(column)}" for column in columns)
        return {
            "Average": [self.base_figures(self.bases), *map(self.figures, columns)],
            "Unrelated": [
                _mean(self.bases, ["unrelated_base"]),
                *(_mean(column, ["unrelated_erased"]) for column in columns),
            ],
            "Best for": [Figures("-"), *map(Figures, wins)],
        }

    @property
    def caution(self) -> str:
        releases = sorted({outcome.old_release for outcome in self.outcomes if outcome.old_release})
        if not releases:
            return ""
        return (
            f"Some cells were judged by CCE {' or '.join(releases)}, whose rules could give a false not-recovered. "
            "Run the sweep with --overwrite to redo any with that verdict."
        )

    @property
    def warnings(self) -> list[str]:
        """What a reader must know before trusting the table."""
        doubts = [
            f"The control “{control.cell.concept}” ended as {control.state}, where it should be not-recovered. So "
            "this sweep has not shown that its searches find only what the model remembers."
            for control in self.controls
            if control.state not in ("not-recovered", "to do")
        ]
        return [*doubts, self.caution] if self.caution else doubts

    def markdown(self) -> str:
        return markdown_text(self)


def average(outcomes: list[Outcome], arm: str) -> float | None:
    values = [rate["value"] for outcome in outcomes if (rate := outcome.rate(arm))]
    return fmean(values) if values else None


def _percentage(outcomes: list[Outcome], arm: str) -> str:
    mean = average(outcomes, arm)
    if mean is None:
        return "none"
    text = f"{100 * mean:.1f}".removesuffix(".0")
    counted = sum(1 for outcome in outcomes if outcome.rate(arm))
    return text if counted == len(outcomes) else f"{text} ({counted} of {len(outcomes)})"


def _mean(outcomes: list[Outcome], arms: list[str], published: Sequence[Published | None] = (None,)) -> Figures:
    """The arms' mean percentages, with the published ones only if every cell has some."""
    text = " / ".join(_percentage(outcomes, arm) for arm in arms)
    figures = [figure if isinstance(figure, list) else [figure] for figure in published if figure is not None]
    if len(figures) < len(published):
        return Figures(text)
    return Figures(text, " / ".join(f"{fmean(column):.1f}" for column in zip(*figures, strict=True)))
