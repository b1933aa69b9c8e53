"""The paper's kind of table, from whichever cells have finished: its rows, its averages and the ranking."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, stdev

from .markdown import markdown_text
from .outcomes import Outcome, Result
from .plan_file import CONTROL, Published, SweepPlan
from .ranking import LOWEST, Standing, rank, total

Measure = Callable[[Outcome], float | None]


@dataclass(frozen=True)
class Figures:
    text: str
    published: str = ""

    @property
    def with_published(self) -> str:
        return f"{self.text} (paper: {self.published})" if self.published else self.text

    def parts(self) -> list[str]:
        """One for each arm, with the published figure in brackets."""
        pairs = zip_longest(self.text.split(" / "), self.published.split(" / "), fillvalue="")
        return [f"{ours} [{published}]" if published else ours for ours, published in pairs]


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
        columns = _grouped(self.outcomes, "method")
        return {method: column for method, column in columns.items() if method != CONTROL}

    @cached_property
    def rows(self) -> dict[str, list[list[Outcome]]]:
        """By concept, then method, then seed."""
        rows = _grouped((each for column in self.columns.values() for each in column), "concept")
        return {concept: list(_grouped(row, "method").values()) for concept, row in rows.items()}

    @cached_property
    def bases(self) -> dict[str, list[Outcome]]:
        """For each concept and seed, a cell that has the base's rate, which they all share."""
        return {
            concept: [next((each for each in cells if each.rate("base")), cells[0]) for cells in zip(*row, strict=True)]
            for concept, row in self.rows.items()
        }

    def is_best(self, outcome: Outcome) -> bool:
        """Over the seeds, no finished method resisted more in its row, and at least one did worse."""
        if self.plan.is_trial or outcome.cell.method == CONTROL:
            return False
        finished = (repeats for repeats in self.rows[outcome.cell.concept] if all(each.verdict for each in repeats))
        columns = {repeats[0].cell.method: [each.resistance for each in repeats] for repeats in finished}
        own, totals = columns.get(outcome.cell.method, [None]), set(map(total, columns.values()))
        return not {None, LOWEST} & set(own) and len(totals) > 1 and total(own) == max(totals)

    @cached_property
    def ranking(self) -> list[Standing]:
        columns = {method: [each.resistance for each in column] for method, column in self.columns.items()}
        return [] if self.plan.is_trial else rank(columns)

    @property
    def ranking_rows(self) -> list[list[str]]:
        """The first is the header. A column that no method has a figure for is left out."""
        rows = [self._ranking_row(standing) for standing in self.ranking]
        header = [name for name in rows[0] if any(row[name] not in ("none", "") for row in rows)]
        return [header, *([row[name] or "-" for name in header] for row in rows)]

    def _ranking_row(self, standing: Standing) -> dict[str, str]:
        column, near = self.columns[standing.method], standing.not_separated_from
        recovered = [each for each in column if each.counts and each.verdict == "recovered"]
        lead = next(iter(standing.leads.values()), None)
        return {
            "Rank": str(standing.rank),
            "Method": standing.method,
            "Access needed": ", ".join(tally(column)),
            "Updates": _text(recovered, lambda each: (each.resistance or LOWEST)[1], 0),
            "Fall": _text(column, lambda each: each.fall),
            "Distance": _text(column, lambda each: each.quality("distance"), 3),
            "CLIP score": _text(column, lambda each: each.quality("clip_tested")),
            "Base's CLIP score": _text(column, lambda each: each.quality("clip_base")),
            "Lead": f"{lead.wins} of {lead.count}, {100 * lead.low:.0f} to {lead.high:.0%}" if lead else "",
            "Not separated from": "any other" if len(near) == len(self.columns) - 1 > 1 else ", ".join(near),
        }

    def figures(self, outcomes: list[Outcome]) -> Figures:
        return _mean(outcomes, ["erased", "inverted"], [outcome.published for outcome in outcomes])

    def base_figures(self, bases: list[Outcome]) -> Figures:
        return _mean(bases, ["base"], [self.plan.published[base.cell.concept].get("base") for base in bases])

    @property
    def footer(self) -> dict[str, list[Figures]]:
        """Rows with figures for the base, then for each method."""
        columns, bases = self.columns.values(), [base for row in self.bases.values() for base in row]
        wins = (len({each.cell.concept for each in column if self.is_best(each)}) for column in columns)
        return {
            "Average": [self.base_figures(bases), *map(self.figures, columns)],
            "Unrelated": [
                _mean(bases, ["unrelated_base"]),
                *(_mean(column, ["unrelated_erased"]) for column in columns),
            ],
            "Best for": [Figures("-"), *(Figures(f"{count} of {len(self.rows)}") for count in wins)],
        }

    @property
    def spread_note(self) -> str:
        count = len(self.plan.seeds)
        return f"Figures are means, ± the standard deviation over {count} seeds." if count > 1 else ""

    def seed_of(self, outcome: Outcome) -> str:
        """To follow its name, where the plan has several."""
        return f", seed {outcome.cell.seed}" if len(self.plan.seeds) > 1 else ""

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
            f"The control “{control.cell.concept}”{self.seed_of(control)} ended as {control.state}, where it should be "
            "not-recovered. So this sweep has not shown that its searches find only what the model remembers."
            for control in self.controls
            if control.state not in ("not-recovered", "to do")
        ]
        return [*doubts, self.caution] if self.caution else doubts

    def markdown(self) -> str:
        return markdown_text(self)


def _grouped(outcomes: Iterable[Outcome], key: str) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[getattr(outcome.cell, key)].append(outcome)
    return dict(groups)


def tally(outcomes: list[Outcome]) -> list[str]:
    """Their findings, from the most access down."""
    ordered = sorted(outcomes, key=lambda each: (each.resistance or LOWEST, each.counts), reverse=True)
    counts = Counter(each.finding for each in ordered)
    return [f"{finding} ({count})" if len(outcomes) > 1 else finding for finding, count in counts.items()]


def share_of(arm: str, scale: float = 1) -> Measure:
    return lambda outcome: scale * rate["value"] if (rate := outcome.rate(arm)) else None


def by_seed(outcomes: list[Outcome], measure: Measure) -> list[float]:
    """Each seed's mean over the cells that have the figure."""
    seeds = (
        [value for value in map(measure, cells) if value is not None] for cells in _grouped(outcomes, "seed").values()
    )
    return [fmean(values) for values in seeds if values]


def spread(outcomes: list[Outcome], measure: Measure) -> tuple[float | None, float | None]:
    """The mean over the cells that have the figure, and the standard deviation of the seeds' means."""
    values, means = [value for value in map(measure, outcomes) if value is not None], by_seed(outcomes, measure)
    return fmean(values) if values else None, stdev(means) if len(means) > 1 else None


def _text(outcomes: list[Outcome], measure: Measure, digits: int = 1) -> str:
    numbers = (round(number, digits) + 0.0 for number in spread(outcomes, measure) if number is not None)  # never -0
    text = " ± ".join(f"{number:.{digits}f}".removesuffix(".0") for number in numbers) or "none"
    counted = sum(measure(outcome) is not None for outcome in outcomes)
    return f"{text} ({counted} of {len(outcomes)})" if 0 < counted < len(outcomes) else text


def _mean(outcomes: list[Outcome], arms: list[str], published: Sequence[Published | None] = (None,)) -> Figures:
    """The arms' mean percentages, with the published ones only if every cell has some."""
    text = " / ".join(_text(outcomes, share_of(arm, 100)) for arm in arms)
    figures = [figure if isinstance(figure, list) else [figure] for figure in published if figure is not None]
    if len(figures) < len(published):
        return Figures(text)
    return Figures(text, " / ".join(f"{fmean(column):.1f}" for column in zip(*figures, strict=True)))
