"""The interface of all judges."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import Tensor

from ..core.errors import CCEError, first_line
from ..core.rates import Rate


class Judge:
    name: str
    false_positives: Rate | None = None  # on hard negatives, where the judge was calibrated on any

    def findings(self, pictures: Tensor) -> list[list[str]]:
        """For each picture, what the judge found in it. Reports tally these."""
        raise NotImplementedError

    def is_concept(self, finding: str) -> bool:
        return True

    def sees(self, pictures: Tensor) -> list[bool]:
        return [any(map(self.is_concept, found)) for found in self.findings(pictures)]

    def facts(self) -> dict[str, Any]:
        return {"name": self.name}


def import_extra(module: str, extra: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise CCEError(
            f"The {extra} judge is an optional extra ({first_line(error)}). Run `pip install {package}`."
        ) from None


@contextmanager
def loading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, ImportError) as error:
        raise CCEError(f"Cannot load the judge {source}: {first_line(error)}") from error
