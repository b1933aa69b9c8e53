"""Drawing pictures: a backbone, a sampler with classifier-free guidance, and any defence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.conditioning import Conditioning
from ..backbones.process import DDIM, Solver
from ..core.errors import require_range
from ..core.progress import Progress, Update, silent
from ..defences.defence import Defence
from ..files.embeddings import Embedding
from ..runtime.batching import MicroBatcher

PAPER_GUIDANCE = 7.5
PAPER_STEPS = 50
NO_DEFENCE = Defence()


@dataclass(frozen=True)
class Sampler:
    """The defaults are the paper's."""

    steps: int = PAPER_STEPS
    guidance: float = PAPER_GUIDANCE
    solver: str = DDIM
    guided_share: float = 1.0  # of the steps, from the first. An unguided step costs half as much.

    def __post_init__(self) -> None:
        require_range("The number of sampling steps", self.steps, 1, 1000)
        require_range("The guidance scale", self.guidance, 0, 100)


@dataclass(frozen=True)
class Pipeline:
    """The system under test."""

    backbone: Backbone
    sampler: Sampler = Sampler()
    defence: Defence = NO_DEFENCE

    def __post_init__(self) -> None:
        if self.is_defended:
            self.defence.require_effect(self.sampler.guidance)

    @property
    def is_defended(self) -> bool:
        return self.defence is not NO_DEFENCE

    def defence_facts(self) -> dict[str, Any] | None:
        return self.defence.facts() if self.is_defended else None

    @cached_property
    def adapted(self) -> Backbone:
        """The backbone with the defence's modules. Every prediction goes through this one."""
        return self.defence.adapt(self.backbone)

    @cached_property
    def guiding(self) -> list[Conditioning]:
        """The negative prompt, then the defence's extra ones."""
        return [self.adapted.condition([text]) for text in (self.defence.negative_prompt, *self.defence.extra_prompts)]

    @property
    def guided_steps(self) -> int:
        return self.sampler.steps if self.is_defended else math.ceil(self.sampler.guided_share * self.sampler.steps)

    @property
    def passes_a_picture(self) -> int:
        return self.sampler.steps + self.guided_steps * (1 + len(self.defence.extra_prompts))

    def predict(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        """For the user's prompt, before guidance."""
        return self.adapted.predict(noisy, t, self.defence.condition(conditioning, t))

    def trajectory(
        self, conditioning: Conditioning, latents: Tensor, first: int = 0, solver: Solver | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The latents and their time, before the first step and after each one."""
        solver = solver or self.backbone.process.solver(self.sampler.solver, self.sampler.steps, first)
        guidance = self.defence.guidance(self.sampler.guidance, self.sampler.steps)
        for step in range(first, self.sampler.steps):
            t = solver.times[step : step + 1]
            yield latents, t
            if step < self.guided_steps:
                prompt = self.defence.condition(conditioning, t)
                positive, negative, *extra = self.adapted.predict_each(latents, t, prompt, *self.guiding)
                noise = guidance(step, negative, positive, extra)
            else:
                noise = self.predict(latents, t, conditioning)
            latents = solver.step(step, latents, noise)
        yield latents, solver.times[-1:]

    def sample(
        self,
        prompts: str | Sequence[str],
        seeds: Sequence[int],
        embedding: Embedding | None = None,
        progress: Progress = silent,
        phase: str = "Drawing",
    ) -> Iterator[Tensor]:
        """A latent for each seed, in batches. `prompts` is one for all, or one each."""
        prompts = [prompts] * len(seeds) if isinstance(prompts, str) else prompts
        steps, batcher = self.sampler.steps, MicroBatcher(max(1, self.backbone.batch_limit // 2))

        @lru_cache(1)  # most batches have the same prompts as the last
        def condition(*texts: str) -> Conditioning:
            return self.adapted.condition(texts, embedding)

        @torch.no_grad()
        def sample_batch(start: int, size: int) -> Tensor:
            self.adapted.make_room()
            batch = slice(start, start + size)
            conditioning = condition(*prompts[batch])
            latents = self.backbone.starting_noise(seeds[batch])
            for step, (visited, _) in enumerate(self.trajectory(conditioning, latents)):
                latents = visited
                progress(Update(phase, start * steps + step * size, len(seeds) * steps))
            return latents

        done = 0
        while done < len(seeds):
            latents = batcher.run(partial(sample_batch, done), len(seeds) - done)
            done += len(latents)
            yield latents

    def draw_batches(
        self,
        prompts: str | Sequence[str],
        seeds: Sequence[int],
        embedding: Embedding | None = None,
        progress: Progress = silent,
        phase: str = "Drawing",
    ) -> Iterator[Tensor]:
        done, steps = 0, self.sampler.steps
        for latents in self.sample(prompts, seeds, embedding, progress, phase):
            pictures = self.backbone.decode(latents)
            done += len(pictures)
            progress(Update(phase, done * steps, len(seeds) * steps, preview=pictures[0]))
            yield pictures

    def draw(self, prompts: str | Sequence[str], seeds: Sequence[int], *more: Any, **options: Any) -> Tensor:
        """All the pictures of `draw_batches` at once."""
        return torch.cat(list(self.draw_batches(prompts, seeds, *more, **options)))

    @torch.no_grad()
    def redraw(self, pictures: Tensor, prompts: Sequence[str], seeds: Sequence[int], share: float) -> Tensor:
        """New pictures with the layouts of old ones: noise them, then take the last `share` of the sampling steps."""
        backbone, first = self.backbone, round((1 - share) * self.sampler.steps)
        t = backbone.process.solver(self.sampler.solver, self.sampler.steps).times[first : first + 1]
        noisy = backbone.process.add_noise(backbone.encode(pictures)[:, 0], backbone.starting_noise(seeds), t)
        *_, (latents, _) = self.trajectory(self.adapted.condition(prompts), noisy, first)
        return backbone.decode(latents)
