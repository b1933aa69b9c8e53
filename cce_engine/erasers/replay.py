"""Hardening's eraser: under all that drew the concept, steer away from it, and hold the rest to the frozen base.

The base's answers are worked out once and replayed, so an update needs neither its passes nor its room on the device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..backbones.conditioning import Conditioning
from ..backbones.student import Student, is_any
from ..core.progress import Update
from ..core.templates import cycled, fill
from ..defences.defence import guided
from ..files.embeddings import Embedding
from ..runtime.devices import send
from ..runtime.draws import random_indices, stratified
from ..runtime.optimizer import Loss, Optimizer
from .job import Hyperparameters, Job
from .sa import REPLAY_PROMPTS

HARDENING = Hyperparameters(100, 2e-5, 4, 64, 16, is_any, kept_prompts=REPLAY_PROMPTS)
TARGETS = 768  # of each kind
NEGATIVE_GUIDANCE = 1.0
WARMUP = 5  # updates
WEIGHT_CAP = 10
Route = Embedding | str  # a way to ask for the concept: a learned word, or a typed prompt


@dataclass(frozen=True)
class Targets:
    """Noisy latents, and the noise that is to be predicted in each. They wait in main memory."""

    noisy: Tensor
    t: Tensor
    noise: Tensor

    def __len__(self) -> int:
        return len(self.t)


@dataclass
class ReplayEraser:
    job: Job
    examples: Tensor  # latents of the concept

    @cached_property
    def _kept_prompts(self) -> list[str]:
        return cycled(self.job.kept_prompts[1:], self.job.settings.pictures)

    @cached_property
    def _kept(self) -> tuple[Targets, list[str]]:
        job = self.job
        latents = job.draw_latents(self._kept_prompts, job.settings.pictures, "pictures to keep")
        prompts = cycled(self._kept_prompts, TARGETS)
        prompts = ["" if index % 5 == 0 else prompt for index, prompt in enumerate(prompts)]
        return self._targets(
            latents, lambda x, t, part: job.base.predict(x, t, job.base.condition(prompts[part]))
        ), prompts

    @cached_property
    def _unwanted(self) -> Targets:
        base = self.job.base
        prompts = [base.condition([text]) for text in (self.job.concept.prompt(), "")]
        return self._targets(
            self.examples, lambda x, t, _: guided(*base.predict_each(x, t, *prompts), 1 + NEGATIVE_GUIDANCE)
        )

    @torch.no_grad()
    def _targets(self, latents: Tensor, predict: Callable[[Tensor, Tensor, slice], Tensor]) -> Targets:
        base, generator, parts = self.job.base, torch.Generator().manual_seed(self.job.seed), []
        times, size = stratified(TARGETS, generator).sqrt(), max(1, base.batch_limit // 2)
        for start in range(0, TARGETS, size):
            part = slice(start, start + size)
            clean = latents[torch.arange(TARGETS)[part] % len(latents)]
            noise = torch.randn(clean.shape, generator=generator)
            clean, noise, t = (send(each, base.device) for each in (clean, noise, times[part]))
            noisy = base.process.add_noise(clean, noise, t)
            parts.append((noisy.cpu(), predict(noisy, t, part).cpu()))
            self.job.progress(Update("Asking the base model", start + len(t), TARGETS))
        noisy, noise = map(torch.cat, zip(*parts, strict=True))
        return Targets(noisy, times, noise)

    def erase(self, student: Student, routes: Sequence[Route], seed: int) -> None:
        job, backbone, settings = self.job, student.backbone, self.job.settings
        unwanted, (kept, prompts) = self._unwanted, self._kept
        generator, size = torch.Generator().manual_seed(seed), settings.batch_size // 2
        optimizer = Optimizer(student.weights.values(), backbone.training_batcher(), backbone.dtype, weight_decay=0)

        def ask(route: Route, template: str) -> Conditioning:
            if isinstance(route, str):
                return backbone.condition([fill(template, route)])
            prompt = fill(template, route.token)
            fits = backbone.text.has_room(prompt, route.token, len(route.vectors))
            return backbone.condition([prompt if fits else route.token], route)

        def next_loss() -> Loss:
            bad, good = random_indices(unwanted, size, generator), random_indices(kept, size, generator)
            chosen = zip(random_indices(routes, size, generator), random_indices(job.templates, size, generator))
            asked = [ask(routes[route], job.templates[template]) for route, template in chosen]
            conditioning = Conditioning.cat([*asked, backbone.condition([prompts[index] for index in good])])
            noisy, t, noise = (
                send(torch.cat([getattr(unwanted, name)[bad], getattr(kept, name)[good]]), backbone.device)
                for name in ("noisy", "t", "noise")
            )
            weights = backbone.process.velocity_weight(t).clamp(max=WEIGHT_CAP)

            def loss(part: slice) -> Tensor:
                errors = (backbone.predict(noisy[part], t[part], conditioning[part]) - noise[part]).square()
                return (errors.mean((1, 2, 3)) * weights[part]).mean()

            return loss

        for step in range(settings.steps):
            scale = min(1, (step + 1) / WARMUP) * (1 + math.cos(math.pi * step / settings.steps)) / 2
            optimizer.step(next_loss(), 2 * size, scale * settings.learning_rate)
            job.progress(Update("Erasing", step + 1, settings.steps, optimizer.loss))
        optimizer.check()
        optimizer.adam.zero_grad()
