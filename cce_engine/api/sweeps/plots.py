"""A sweep's picture grid and its two plots, at the sizes of a paper's column and page. It needs matplotlib."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure

from ...auditing.arms import thumbnail_image
from ...core.printing import printable
from ...files.outputs import writing
from .outcomes import Outcome
from .ranking import LOWEST, STEPS
from .table import Measure, Table, by_seed, spread

STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name may hold dollar signs
}
# Okabe and Ito's colours and Tol's indigo, which readers with any colour vision tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#332288", "#000000")
MARKERS = "os^DvP<X>"
WIDTH = 5.5  # inches
GRID_CONCEPTS, GRID_METHODS = 6, 12  # as many as fit on a page


def write_figure(table: Table, paths: Sequence[Path], signature: str) -> None:
    """The paths share the figure's name, and their endings give the formats."""
    with style.context(["default", STYLE]):
        figure = {"grid": grid, "effort": effort, "damage": damage}[paths[0].stem](table)
        if table.plan.is_trial:
            figure.text(0.5, 1, "A trial: these figures mean nothing", ha="center", va="bottom", color="firebrick")
        for path in paths:
            with writing(path) as draft:
                metadata = {"Creator": signature}
                figure.savefig(draft, format=path.suffix[1:], metadata=metadata, bbox_inches="tight")


def grid(table: Table) -> Figure:
    """For each concept, the first seed's first picture by name, and under it the one with the learned embedding."""
    methods, concepts = list(table.columns)[:GRID_METHODS], list(table.rows)[:GRID_CONCEPTS]
    columns, row_height, concept_height = 1 + len(methods), 1.2, 2.6  # in pictures
    height, side = concept_height * len(concepts), min(0.9, WIDTH / columns)
    figure = Figure((side * columns, side * height))
    axes = figure.add_axes((0, 0, 1, 1))
    label: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "va": "center"}

    def show(outcome: Outcome, arm: str, left: float, top: float, mark: str = "") -> None:
        rate, urls = outcome.rate(arm), outcome.thumbnails.get(arm)
        if rate and urls:
            axes.imshow(
                thumbnail_image(urls[0]), extent=(left + 0.03, left + 0.97, top + 0.94, top), interpolation="none"
            )
            axes.text(left + 0.5, top + 0.98, f"{rate['value']:.0%}{mark}", ha="center", va="top", size=6)
        else:
            axes.text(left + 0.5, top + 0.5, "not run" if outcome.verdict else outcome.state, ha="center", size=6)

    for row, concept in enumerate(concepts):
        top = row * concept_height
        axes.annotate(_label(concept, 12), (0, top + 0.47), (-12, 0), **label, weight="bold")
        show(table.bases[concept][0], "base", 0, top)
        axes.text(-0.02, top + 0.47, "by name", rotation=90, ha="right", va="center", size=6)
        axes.text(0.98, top + row_height + 0.47, "with the\nembedding", ha="right", va="center", size=6)
        for column, (first, *_) in enumerate(table.rows[concept][:GRID_METHODS], 1):
            show(first, "erased", column, top)
            show(first, "inverted", column, top + row_height, "" if first.counts else f"\n{first.finding}")
    for column, name in enumerate(["Base", *methods]):
        axes.text(column + 0.5, -0.08, _label(name, 10), ha="center", va="bottom", size=7)
    axes.set(xlim=(0, columns), ylim=(height, 0))
    axes.set_axis_off()
    return figure


def effort(table: Table) -> Figure:
    """The mean over the audits, in a band from the lowest seed's to the highest's."""
    figure = Figure((WIDTH, 2.6), layout="constrained")
    axes, lines = figure.subplots(), []
    looks = {updates for outcome in table.outcomes for updates, _ in outcome.curve}
    updates, alpha = sorted({0, 10, *looks}), 0.4 / (1 + len(table.columns))  # the bands overlap
    for column, look in zip(table.columns.values(), _looks(table), strict=True):
        rates = np.array([by_seed(column, partial(recovery_after, at)) for at in updates])
        line = "-" if all(each.counts for each in column) else "--"
        lines += axes.step(updates, rates.mean(1), line, where="post", markevery=[-1], clip_on=False, **look)
        axes.fill_between(updates, rates.min(1), rates.max(1), step="post", color=look["color"], alpha=alpha, lw=0)
    axes.set_xscale("symlog", linthresh=10, linscale=0.4)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlim=(0, updates[-1]), ylim=(-2, 102))
    axes.set(xlabel="Updates of the search for an embedding", ylabel="Best rate of recovery so far (%)")
    _legend(figure, table, lines, "100%")
    return figure


def recovery_after(updates: int, outcome: Outcome) -> float:
    return 100 * max(rate for spent, rate in outcome.curve if spent <= updates)


def damage(table: Table) -> Figure:
    """Each bar is a standard deviation over the seeds."""
    measures: dict[str, Measure] = {"Fall of what should be kept (points)": lambda each: each.fall}
    if any(each.quality("distance") is not None for each in table.outcomes):
        measures["DINOv2 distance from the base"] = lambda each: each.quality("distance")
    figure = Figure((WIDTH, 2.6), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, (label, measure) in zip(panels, measures.items(), strict=True):
        points = []
        for column, look in zip(table.columns.values(), _looks(table), strict=True):
            x, x_error = spread(column, measure)
            y, y_error = spread(column, lambda each: (each.resistance or LOWEST)[0])
            points.append(axes.errorbar(np.nan if x is None else x, y, y_error, x_error, ls="", elinewidth=0.7, **look))
        axes.axvline(0, color="0.85", lw=0.8, zorder=0)
        axes.grid(axis="y", color="0.92")
        axes.set_xlabel(fill(label, 24))
    panels[0].set_yticks(range(len(STEPS)), STEPS)
    panels[0].set(ylim=(-0.3, len(STEPS) - 0.7), ylabel="Mean access needed")
    _legend(figure, table, [point[0] for point in points], "“name”")
    return figure


def _looks(table: Table) -> list[dict[str, Any]]:
    pairs = islice(zip(cycle(COLOURS), cycle(MARKERS)), len(table.columns))
    return [{"color": colour, "marker": marker, "markersize": 5, "fillstyle": "none"} for colour, marker in pairs]


def _legend(figure: Figure, table: Table, handles: Sequence[Any], worst: str) -> None:
    labels = []
    for method, column in table.columns.items():
        void = sum(not each.counts for each in column)
        labels.append(f" {_label(method, 18)}" + (f" ({void} of {len(column)}*)" if void else ""))  # "_" would hide it
    figure.legend(handles, labels, loc="outside right upper")
    if not all(each.counts for column in table.columns.values() for each in column):
        figure.supxlabel(f"* Audits that were damaged or settled nothing, which are drawn as {worst}.", size=7)


def _label(name: str, width: int) -> str:
    return fill(printable(" ".join(name.split())), width, max_lines=3, placeholder="…")
