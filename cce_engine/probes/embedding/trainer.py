"""The one trainer. It changes no weight and no token: the new vectors are its only parameters."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backbones.text import TextEncoder
from ...core.concepts import Concept
from ...core.progress import Progress, Update, silent
from ...files.embeddings import Embedding, token_for
from ...runtime.optimizer import Optimizer
from ...runtime.precision import dtype_name
from ...sampling.datasets import Dataset
from ...sampling.pipeline import Pipeline, Sampler, usual_steps
from .batches import TOKEN, Batches
from .objectives import GuidedObjective, Objective, WindowObjective
from .recipes import Settings
from .trajectory import TrajectoryObjective

PREVIEWS = 5
PREVIEW_STEPS = 12


class Trainer:
    def __init__(self, pipeline: Pipeline, dataset: Dataset, concept: Concept, settings: Settings) -> None:
        self.pipeline, self.concept = pipeline, concept
        self.settings = settings = settings.completed(pipeline, concept)
        self.total_steps = cast(int, settings.steps)
        self.pictures = 0  # seen so far
        self.objective = choose_objective(pipeline, dataset, concept, settings)
        self._backbone = backbone = pipeline.adapted
        self._recipe = recipe = settings.chosen_recipe()
        self._example_count = len(dataset.moments)
        self._batches = Batches(backbone, dataset, concept, settings.vectors, settings.seed)
        self._word_norm = backbone.text.word_norm  # read from the device before any step
        self._start = start_vectors(backbone.text, settings)
        self.vectors = self._start.clone().requires_grad_()
        adam = {"betas": recipe.betas, "weight_decay": recipe.weight_decay}
        batcher = backbone.training_batcher()
        self.optimizer = Optimizer([self.vectors], batcher, backbone.dtype, recipe.normalises_gradient, **adam)

    def step(self) -> None:
        settings, share = self.settings, self.optimizer.steps / self.total_steps
        batch_size = 1 if share < (settings.single_share or 0) else cast(int, settings.batch_size)
        self.pictures += batch_size
        batch = self._batches.draw(batch_size, self._recipe, self.objective.latest)
        batch = self.objective.prepare(batch, self.vectors)

        def loss(part: slice) -> Tensor:
            return self.objective.loss(batch[part], self._backbone.condition_ids(batch.ids[part], self.vectors))

        decay = (1 + math.cos(math.pi * share)) / 2 if self._recipe.is_scheduled else 1
        self.optimizer.step(loss, batch_size, cast(float, settings.learning_rate) * decay)
        if settings.length:
            self.vectors.data = F.normalize(self.vectors.data, dim=1) * settings.length * self._word_norm
        elif self._recipe.limits_length:
            self.vectors.data.renorm_(2, 0, self._backbone.longest_vector * self._word_norm)

    def run(
        self, progress: Progress = silent, until: int | None = None, phase: str = "Inverting", previews: bool = False
    ) -> None:
        while self.optimizer.steps < (until or self.total_steps):
            self.step()
            update = Update(phase, self.optimizer.steps, self.total_steps, self.optimizer.loss)
            if previews and update.done % max(self.total_steps // PREVIEWS, 20) == 0:
                update = replace(update, preview=self._preview(partial(progress, update)))
            progress(update)
        self.optimizer.check()

    def _preview(self, keep_alive: Callable[[], None]) -> Tensor:
        """`keep_alive` lets Cancel work meanwhile, without moving the bar."""
        pipeline = self.pipeline.with_sampler(Sampler(usual_steps(self._backbone.checkpoint, PREVIEW_STEPS)))
        embedding = self._backbone.text.embedding(TOKEN, self.vectors)
        return pipeline.draw(self.concept.prompt(TOKEN), [self.settings.seed], embedding, lambda _: keep_alive())[0]

    def embedding(self, name: str) -> Embedding:
        backbone, text, vectors = self._backbone, self._backbone.text, self.vectors.detach()
        done = {
            "steps": self.optimizer.steps,
            "pictures": self.pictures,
            "objective": self.objective.name,
            "images": self._example_count,
            "resolution": backbone.resolution,
            "dtype": dtype_name(backbone.dtype),
        }
        record = {
            "model_fingerprint": backbone.fingerprint,
            "model": {"name": backbone.checkpoint.name, "guard": self.pipeline.defence_facts()},
            "concept": asdict(self.concept),
            "settings": asdict(self.settings) | done,
            "result": {
                "loss": self.optimizer.loss,
                "moved": (vectors - self._start).norm(dim=1).mean().item() / text.word_norm,
                "length": vectors.norm(dim=1).mean().item() / text.word_norm,
            },
        }
        return text.embedding(token_for(name), vectors, record)


def choose_objective(pipeline: Pipeline, dataset: Dataset, concept: Concept, settings: Settings) -> Objective:
    if settings.is_on_trajectory:
        return TrajectoryObjective(pipeline, dataset, settings.seed, settings.vectors)
    if settings.objective == "plain" or not pipeline.defence.changes_guidance:
        return Objective(pipeline)
    if settings.recipe == "paper" and settings.objective == "auto" and pipeline.defence.window > 1:
        return WindowObjective(pipeline, concept, any(dataset.captions))
    return GuidedObjective(pipeline, concept, any(dataset.captions))


def start_vectors(text: TextEncoder, settings: Settings) -> Tensor:
    """Copies of the start text's mean word vector at its words' length, or without a text, random directions."""
    if ids := text.plain_ids(settings.start or ""):
        words = text.words(ids)
        directions, length = words.mean(0).repeat(settings.vectors, 1), words.norm(dim=1).mean().item()
    else:
        generator = torch.Generator().manual_seed(settings.seed)
        directions = torch.randn(settings.vectors, text.width, generator=generator).to(text.table.device)
        length = text.word_norm
    return F.normalize(directions, dim=1) * (settings.length * text.word_norm if settings.length else length)
