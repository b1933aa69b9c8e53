"""`cce ratings`: means and 95% intervals from the raters' files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.stats import t as student

from ..core.errors import CCEError
from ..core.progress import Progress, silent
from ..files.paths import PathLike
from ..files.reading import read_json
from ..files.tables import read_table

COLUMNS = (("rater",), ("item",), ("rating",))


def ratings(key: PathLike, files: Sequence[PathLike], *, progress: Progress = silent) -> list[dict[str, Any]]:
    """A row for each method and arm. One rater's answers are not independent, so each rater counts once."""
    items = read_json(Path(key).expanduser()).get("items")
    if not isinstance(items, dict):
        raise CCEError(f"{key} is not the key.json of a study.")
    grouped: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for (rater, item), rating in _answers([Path(file).expanduser() for file in files], items).items():
        grouped[items[item]["method"], items[item]["arm"]][rater].append(rating)
    return [
        {"method": method, "arm": arm, **_summary(list(raters.values()))}
        for (method, arm), raters in sorted(grouped.items())
    ]


def _answers(paths: list[Path], items: dict[str, Any]) -> dict[tuple[str, str], int]:
    answers: dict[tuple[str, str], int] = {}
    for where, cells in (row for path in paths for row in read_table(path, COLUMNS)):
        rater, item, rating = (cell.casefold() for cell in cells)
        if item not in items:
            raise CCEError(f"{where}: the item {item!r} is not in this study's key.")
        if not rater or not re.fullmatch(r"[1-5]([.,]0+)?", rating):
            raise CCEError(f"{where} needs a rater, and a whole rating from 1 to 5; it has {rater!r} and {rating!r}.")
        if answers.setdefault((rater, item), int(rating[0])) != int(rating[0]):  # a file sent twice counts once
            raise CCEError(f"{where}: {rater} has already given {item} another rating.")
    if not answers:
        raise CCEError("The files hold no ratings.")
    return answers


def _summary(by_rater: list[list[int]]) -> dict[str, Any]:
    """Student's interval over the raters' means; a single rater gives none."""
    means = [fmean(answers) for answers in by_rater]
    mean = fmean(means)
    low = high = None
    if len(means) > 1:
        reach = float(student.ppf(0.975, len(means) - 1)) * stdev(means) / len(means) ** 0.5
        low, high = round(max(1.0, mean - reach), 3), round(min(5.0, mean + reach), 3)
    return {"mean": round(mean, 3), "low": low, "high": high, "raters": len(means), "ratings": sum(map(len, by_rater))}
