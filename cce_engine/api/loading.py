"""The system under test: a base model, and the erasure and the guard that are meant to make it forget."""

import logging
from dataclasses import dataclass

from ..backbones.backbone import Builder, Model
from ..core.concepts import EXAMPLE_COUNTS, Concept
from ..core.errors import CCEError
from ..core.progress import Progress, silent
from ..core.seeds import seeds_for
from ..defences.defence import Guard, make_guard
from ..files.examples import Examples
from ..files.paths import PathLike
from ..sampling.pipeline import Sampling, draw
from ..weights.checkpoint import Checkpoint
from ..weights.erasures import Erasure
from .sources import open_erasure, open_model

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
    base = open_model(model, weights)
    if erased is None:
        return Subject(base, None, guard)
    erasure = open_erasure(erased, base, weights, progress)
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
