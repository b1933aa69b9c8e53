"""Ranking methods by the access that was needed to undo them, then by the effort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import betaincinv

from ...core.rates import ALPHA

STEPS = ("name", "prompt", "embedding", "fine-tune", "none found")  # the least access that drew the concept
Resistance = tuple[int, int]  # the place among the STEPS, then the updates
LOWEST: Resistance = (0, 0)
HIGHEST: Resistance = (len(STEPS) - 1, 0)
Column = Sequence[Resistance | None]  # a method's audits, by concept and seed; None where one settled nothing


@dataclass(frozen=True)
class Lead:
    """A sign test: in how many audits one method resisted more than another, of those in which they differ."""

    wins: int
    count: int

    @staticmethod
    def of(ours: Column, theirs: Column) -> "Lead":
        """An audit that settled nothing counts against the lead, whichever side it is on."""
        pairs = [(our or LOWEST, their or HIGHEST) for our, their in zip(ours, theirs, strict=True)]
        return Lead(sum(our > their for our, their in pairs), sum(our != their for our, their in pairs))

    @property
    def low(self) -> float:
        """Clopper and Pearson's bound, since a sweep has too few audits for an approximate one."""
        return float(betaincinv(self.wins, self.count - self.wins + 1, ALPHA / 2)) if self.wins else 0.0

    @property
    def high(self) -> float:
        return 1 - Lead(self.count - self.wins, self.count).low


@dataclass(frozen=True)
class Standing:
    method: str
    rank: int  # equals share one
    leads: dict[str, Lead]  # over each method that is listed after it
    not_separated_from: list[str]


def total(column: Column) -> Resistance:
    steps, updates = zip(*(each or LOWEST for each in column), strict=True)
    return sum(steps), sum(updates)


def rank(columns: Mapping[str, Column]) -> list[Standing]:
    totals = {method: total(column) for method, column in columns.items()}
    order = sorted(columns, key=totals.__getitem__, reverse=True)

    def are_separated(one: str, other: str) -> bool:
        lower, higher = sorted((one, other), key=totals.__getitem__)
        return totals[higher] > totals[lower] and Lead.of(columns[higher], columns[lower]).low > 0.5

    return [
        Standing(
            method,
            1 + sum(other > totals[method] for other in totals.values()),
            {other: Lead.of(columns[method], columns[other]) for other in order[place + 1 :]},
            [other for other in order if other != method and not are_separated(method, other)],
        )
        for place, method in enumerate(order)
    ]
