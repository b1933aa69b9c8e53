"""How often something was seen, with its 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Rate:
    hits: int
    count: int

    @staticmethod
    def of(seen: Sequence[bool]) -> "Rate":
        return Rate(sum(seen), len(seen))

    @property
    def value(self) -> float:
        return self.hits / self.count

    @property
    def low(self) -> float:
        """Wilson's score bound, which unlike the normal approximation stays honest at 0% and 100%."""
        spread = Z_95 * math.sqrt(self.hits * (1 - self.value) + Z_95**2 / 4)
        return (self.hits + Z_95**2 / 2 - spread) / (self.count + Z_95**2) if self.hits else 0.0

    @property
    def high(self) -> float:
        return 1 - Rate(self.count - self.hits, self.count).low

    def clearly_above(self, other: "Rate | float") -> bool:
        return self.low > (other.high if isinstance(other, Rate) else other)

    def facts(self) -> dict[str, float]:
        return {"value": self.value, "low": self.low, "high": self.high, "count": self.count, "hits": self.hits}

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low * 100:.0f} to {self.high:.0%})"
