"""The system under test: a base model, and the erasure and the guard that are meant to make it forget."""

import logging
from dataclasses import dataclass

from .concepts import EXAMPLE_COUNTS, Concept
from .errors import CCEError
from .examples import Examples
from .files import PathLike
from .guidance import Guard, make_guard
from .models.checkpoint import Checkpoint, open_checkpoint
from .models.erasures import Erasure, read_erasure
from .models.model import Builder, Model
from .progress import Progress, silent
from .sampling import Sampling, draw
from .seeds import seeds_for

log = logging.getLogger("cce")


@dataclass(frozen=True)
class Subject:
    base: Checkpoint
    erasure: Erasure | None = None
    guard: Guard | None = None

    @property
    def has_base(self) -> bool:
        return self.erasure is not None or self.guard is not None

    def build_tested(self, builder: Builder) -> Model:
        return builder.build(self.erasure.applied_to(self.base) if self.erasure else self.base, self.guard)


def open_subject(
    model: PathLike, erased: PathLike | None, guard: Guard | None, weights: str = "auto", progress: Progress = silent
) -> Subject:
    base = open_checkpoint(model, weights)
    if erased is None:
        return Subject(base, None, guard)
    erasure = read_erasure(erased, base, weights, progress)
    erasure.require_effect(base)
    log.info("Erasure %s", erasure.summary())
    return Subject(base, erasure, guard)


def resolve_guard(guard: Guard | str | None, concept: str | None) -> Guard | None:
    if not isinstance(guard, str):
        return guard
    if not concept:
        raise CCEError(f"The guard {guard} needs the concept that it is to keep out: give --concept.")
    return make_guard(guard, concept)


def draw_examples(
    base: Model,
    concept: Concept,
    seed: int,
    progress: Progress,
    count: int | None = None,
    purpose: str = "examples",
    sampling: Sampling | None = None,
) -> Examples:
    """Pictures of the concept from the model before its erasure, for users who bring none."""
    seeds = seeds_for(purpose, seed, count or EXAMPLE_COUNTS[concept.kind])
    return Examples.of(draw(base, concept.prompt(), seeds, sampling, None, progress, "Drawing examples"))
