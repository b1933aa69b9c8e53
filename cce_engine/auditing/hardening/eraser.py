"""Hardening's eraser: the model learns to denoise the concept's pictures into others, and replays what it must keep.

An embedding can reach almost any text states, so it is not enough to close the prompts that are known. Half of the
concept's pictures therefore come with the prompts to keep, at times when the picture already shows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import torch
from torch import Tensor

from ...backbones.backbone import Backbone
from ...backbones.conditioning import Conditioning
from ...backbones.student import Student
from ...core.progress import Update
from ...core.templates import fill
from ...defences.defence import guided
from ...erasers.job import Hyperparameters, Job
from ...files.embeddings import Embedding
from ...files.tensors import Weights
from ...probes.embedding.trajectory import posterior_mean
from ...runtime.devices import send
from ...runtime.draws import random_indices, stratified
from ...runtime.optimizer import Optimizer

REPLAYS_A_PICTURE = 12
REPLAY_WEIGHT = 2
EMPTY_SHARE = 0.2  # of the prompts to keep, since guidance rests on the empty one
LATEST_SHOWING = 0.6  # the time up to which a noisy latent tells the concept from other things
OVERSHOOT = 0.5  # without it, several vectors settle on hybrids of the concept and a kept one
WEIGHT_CAP = 2
WARMUP = 5  # updates
TEMPLATES = 8  # for each embedding
Route = Embedding | str  # a way to ask for the concept: a learned word, or a typed prompt


@dataclass(frozen=True)
class Targets:
    """A batch of noisy latents, and the noise that is to be predicted in each."""

    noisy: Tensor
    noise: Tensor
    t: Tensor
    weights: Tensor
    prompts: Tensor  # places in a table of conditionings

    def __getitem__(self, part: slice | Tensor) -> "Targets":
        return Targets(*(getattr(self, field.name)[part] for field in fields(self)))

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(send(getattr(self, field.name), device) for field in fields(self)))

    @staticmethod
    def cat(parts: Sequence["Targets"]) -> "Targets":
        return Targets(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(Targets)))

    def loss(self, backbone: Backbone, table: Conditioning, part: slice) -> Tensor:
        predicted = backbone.predict(self.noisy[part], self.t[part], table[self.prompts[part]])
        return ((predicted - self.noise[part]).square().mean((1, 2, 3)) * self.weights[part]).mean()


class ReplayEraser:
    """The base's answers are worked out once, so an update needs neither its passes nor its room on the device."""

    def __init__(self, job: Job, kept: Tensor, prompts: Sequence[str]) -> None:
        """`kept` are latents without the concept, which the base drew for these prompts."""
        self._kept, self._prompts = kept, [*prompts, ""]
        pictures = torch.arange(len(kept)).repeat(REPLAYS_A_PICTURE)
        places = pictures.masked_fill(torch.rand(len(pictures), generator=job.generator) < EMPTY_SHARE, len(kept))
        table, size, parts = job.base.condition(self._prompts), max(1, job.base.batch_limit // 2), []
        for chosen, asked in zip(pictures.split(size), places.split(size), strict=True):
            batch = job.noised(kept[chosen], stratified(len(chosen), job.generator).sqrt())
            with torch.no_grad():
                noise = job.base.predict(batch.noisy, batch.t, table[asked])
            weights = REPLAY_WEIGHT * job.base.process.velocity_weight(batch.t).clamp(max=WEIGHT_CAP)
            parts.append(Targets(batch.noisy.cpu(), noise.cpu(), batch.t.cpu(), weights.cpu(), asked))
            job.progress(Update("Asking the base model", sum(len(part.t) for part in parts), len(pictures)))
        self._replays = Targets.cat(parts)

    def erase(self, job: Job, student: Student, routes: Sequence[Route], unwanted: Tensor) -> None:
        """`unwanted` are latents of the concept."""
        backbone, settings, generator = student.backbone, job.settings, job.generator
        table = Conditioning.cat([backbone.condition(self._prompts), *(asking(job, backbone, each) for each in routes)])
        weights = [weight.requires_grad_() for weight in student.weights.values()]
        optimizer = Optimizer(weights, backbone.training_batcher(), backbone.dtype, weight_decay=0)
        kept, quarter, first_route = send(self._kept, backbone.device), settings.batch_size // 4, len(self._prompts)
        for step in range(settings.steps):
            replayed = self._replays[random_indices(self._replays.t, 2 * quarter, generator)]
            by_route = torch.randint(first_route, len(table), (quarter,), generator=generator)
            times = [stratified(quarter, generator).sqrt(), LATEST_SHOWING * stratified(quarter, generator)]
            latents = unwanted[random_indices(unwanted, 2 * quarter, generator)]
            prompts = torch.cat([by_route, replayed.prompts[:quarter]])
            targets = Targets.cat([redirected(job, latents, torch.cat(times), kept, prompts), replayed.to(kept.device)])
            scale = min(1, (step + 1) / WARMUP) * (1 + math.cos(math.pi * step / settings.steps)) / 2
            optimizer.step(partial(targets.loss, backbone, table), 4 * quarter, scale * settings.learning_rate)
            job.progress(Update("Erasing", step + 1, settings.steps, optimizer.loss))
        optimizer.check()


def frozen_student(tested: Backbone, trained: Weights, settings: Hyperparameters) -> Student:
    """With the weights that have been `trained` so far. It is frozen for the search, until it is erased from."""
    checkpoint = replace(tested.checkpoint, weights=tested.checkpoint.weights | trained)
    student = Student(replace(tested, checkpoint=checkpoint), settings.layers)
    student.backbone.denoiser.requires_grad_(False)
    return student


def redirected(job: Job, latents: Tensor, t: Tensor, kept: Tensor, prompts: Tensor) -> Targets:
    """The target is k + OVERSHOOT (k - x_0), where k = E[x_0 | x_t] if x_0 were one of the kept latents."""
    batch = job.noised(latents, t)
    signal, spread = job.base.process.scales(batch.t)
    target = guided(send(latents, kept.device), posterior_mean(kept, batch.noisy, signal, spread), 1 + OVERSHOOT)
    weights = (spread / signal).square().flatten().clamp(max=WEIGHT_CAP)  # for an error in x_0, not in the noise
    return Targets(batch.noisy, (batch.noisy - signal * target) / spread, batch.t, weights, send(prompts, kept.device))


def asking(job: Job, backbone: Backbone, route: Route) -> Conditioning:
    """As many rows for each route. A learned word stands in the sampling prompt and in some of the templates."""
    if isinstance(route, str):
        return backbone.condition([route] * TEMPLATES)
    templates = (job.templates[index] for index in random_indices(job.templates, TEMPLATES - 1, job.generator))
    prompts = [job.concept.prompt(route.token), *(fill(template, route.token) for template in templates)]
    return backbone.condition(prompts, route)
