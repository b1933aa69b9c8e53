"""How often something was seen, with its 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

from scipy.optimize import brentq
from scipy.special import betaln, xlog1py, xlogy

ALPHA = 0.05
Z_95 = 1.959963984540054


class RateFacts(TypedDict):
    value: float
    low: float
    high: float
    count: int
    hits: int


@dataclass(frozen=True)
class Rate:
    hits: int
    count: int
    is_sequential: bool = False  # the count was not fixed beforehand: drawing stopped when the answer looked clear

    @staticmethod
    def of(seen: Sequence[bool], is_sequential: bool = False) -> "Rate":
        return Rate(sum(seen), len(seen), is_sequential)

    @property
    def value(self) -> float:
        return self.hits / self.count

    @property
    def low(self) -> float:
        if self.hits == 0:
            return 0.0
        return sequential_bound(self.hits, self.count) if self.is_sequential else wilson_bound(self.hits, self.count)

    @property
    def high(self) -> float:
        return 1 - replace(self, hits=self.count - self.hits).low

    def clearly_above(self, share: float) -> bool:
        return self.low > share

    def clearly_under(self, share: float) -> bool:
        return self.high < share

    def facts(self) -> RateFacts:
        return {"value": self.value, "low": self.low, "high": self.high, "count": self.count, "hits": self.hits}

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low * 100:.0f} to {self.high:.0%})"


def wilson_bound(hits: int, count: int) -> float:
    """The lower end of Wilson's score interval, which holds up at 0% and 100%."""
    spread = Z_95 * math.sqrt(hits * (1 - hits / count) + Z_95**2 / 4)
    return (hits + Z_95**2 / 2 - spread) / (count + Z_95**2)


def sequential_bound(hits: int, count: int) -> float:
    """The lower end of Robbins' beta-binomial confidence sequence, which holds at every count at once.

    A rate p is rejected once the data are 1 / ALPHA times as likely under Jeffreys' prior as under p. By Ville's
    inequality that ever happens to the true rate with probability ALPHA at most, whatever the stopping rule.
    """
    misses = count - hits
    threshold = betaln(hits + 0.5, misses + 0.5) - betaln(0.5, 0.5) + math.log(ALPHA)
    return float(brentq(lambda p: xlogy(hits, p) + xlog1py(misses, -p) - threshold, 1e-300, hits / count))


@dataclass(frozen=True)
class Comparison:
    """The judge's answers on two sets of pictures from the same seeds."""

    before: Sequence[bool]
    after: Sequence[bool]
    is_sequential: bool = False

    @property
    def fall(self) -> float:
        return (sum(self.before) - sum(self.after)) / len(self.before)

    def clearly_falls(self, size: float) -> bool:
        """By `size` or more, and beyond chance: a sign test on the seeds where the two answers differ."""
        is_lost = [before for before, after in zip(self.before, self.after, strict=True) if before != after]
        return self.fall >= size and Rate.of(is_lost, self.is_sequential).clearly_above(0.5)

    def clearly_rises(self, size: float) -> bool:
        return replace(self, before=self.after, after=self.before).clearly_falls(size)
