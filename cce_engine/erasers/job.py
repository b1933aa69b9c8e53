"""What an eraser is asked to do, and the training data that it draws from the base model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Model
from ..core.choices import MAX_BATCH, MAX_EXAMPLES, MAX_STEPS
from ..core.concepts import Concept
from ..core.errors import CCEError, require_range
from ..core.progress import Progress
from ..core.seeds import seeds_for
from ..core.templates import fill
from ..files.examples import Examples
from ..lab.words import STYLES, TRAINED_DIGITS
from ..probes.embedding.batches import encode_examples
from ..runtime.optimizer import pick, stratified
from ..sampling.pipeline import Sampling, draw_batches

# What takes the concept's place, from the paper's Appendix A.
REPLACEMENTS = {
    "object": "kangaroo",
    "style": "photorealism",
    "identity": "middle-aged person",
    "nudity": "person wearing clothes",
}
LAB_REPLACEMENTS = {"object": ("four", "two"), "style": ("ink", "chalk")}
LIMITS = {
    "steps": (1, MAX_STEPS),
    "learning_rate": (1e-10, 1),
    "batch_size": (1, MAX_BATCH),
    "pictures": (1, MAX_EXAMPLES),
}


@dataclass(frozen=True)
class Tuning:
    """A method's numbers; 0 where it has no use for one."""

    steps: int = 0
    learning_rate: float = 0
    batch_size: int = 0
    pictures: int = 0  # how many it draws from the base model

    def changed(self, method: str, **given: Any) -> "Tuning":
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if not getattr(self, name):
                raise CCEError(f"The method {method} has no use for {name.replace('_', ' ')}.")
            require_range(f"The eraser's {name.replace('_', ' ')}", value, *LIMITS[name])
        return replace(self, **given)


@dataclass(frozen=True)
class Noised:
    noisy: Tensor
    noise: Tensor
    timesteps: Tensor

    def __getitem__(self, rows: slice) -> "Noised":
        return Noised(*(getattr(self, field.name)[rows] for field in fields(self)))

    def denoising_loss(self, model: Model, states: Tensor) -> Tensor:
        return F.mse_loss(model.predict_noise(self.noisy, self.timesteps, states), self.noise)


@dataclass(frozen=True)
class Job:
    model: Model
    concept: Concept
    tuning: Tuning
    sampling: Sampling
    seed: int
    progress: Progress
    replacement: str | None = None
    preserve: Sequence[str] = ()
    examples: Examples | None = None

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    @property
    def stand_in(self) -> Concept:
        """The surrogate of SA and the anchor of AC."""
        usual = LAB_REPLACEMENTS.get(self.concept.kind, ()) if self.model.is_lab else ()
        name = self.replacement or next(
            (name for name in usual if name != self.concept.name.lower()), REPLACEMENTS[self.concept.kind]
        )
        if name.casefold() == self.concept.name.casefold():
            raise CCEError(f"{name!r} cannot replace itself. Name another concept with --replacement.")
        return Concept(name, self.concept.kind)

    @property
    def other_lab_concepts(self) -> list[Concept]:
        known = [*map(Concept, TRAINED_DIGITS), *(Concept(name, "style") for name in STYLES)]
        return [concept for concept in known if self.model.is_lab and concept.name != self.concept.name.lower()]

    def prompts(self, concept: Concept) -> list[str]:
        """The concept in every training template. The lists of two concepts of one kind pair up."""
        return [fill(template, concept.name) for template in ("{}", *self.concept.templates(self.model.is_lab))]

    def drawn(self, prompts: Sequence[str], count: int, purpose: str) -> Tensor:
        """Latents; row i is of prompt i % len(prompts)."""
        repeated, seeds = [prompts[row % len(prompts)] for row in range(count)], seeds_for(purpose, self.seed, count)
        return torch.cat(
            list(
                draw_batches(
                    self.model, repeated, seeds, self.sampling, None, self.progress, f"Drawing {purpose}", decode=False
                )
            )
        )

    def concept_latents(self) -> Tensor:
        if self.examples:
            return encode_examples(self.model, self.examples, self.progress).moments[:, 0]
        return self.drawn([self.concept.prompt()], self.tuning.pictures, "examples")

    def pick(self, choices: Sequence[Any] | Tensor) -> Tensor:
        return pick(choices, self.tuning.batch_size, self.generator)

    def noised(self, latents: Tensor) -> Noised:
        schedule, noise = self.model.schedule, torch.randn(latents.shape, generator=self.generator)
        timesteps = (stratified(len(latents), self.generator) * len(schedule)).long().clamp(max=len(schedule) - 1)
        latents, noise, timesteps = (part.to(self.model.device) for part in (latents, noise, timesteps))
        return Noised(schedule.add_noise(latents, noise, timesteps), noise, timesteps)
