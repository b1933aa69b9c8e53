"""The one trainer. It changes no weight and no token: the new vectors are its only parameters."""

import math
from dataclasses import asdict
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backbones.backbone import Model
from ...backbones.behaviour import refuse_other_prediction
from ...core.concepts import Concept
from ...core.progress import Progress, Update, silent
from ...files.embeddings import Embedding, token_for
from ...files.examples import Examples
from ...runtime.devices import dtype_name
from ...runtime.optimizer import Descent
from ...sampling.pipeline import Sampling, draw
from .batches import TOKEN, Batches, EncodedExamples, encode_examples
from .objectives import choose_objective
from .path import PathObjective
from .recipes import Settings

PREVIEWS = 5
PREVIEW_STEPS = 12


class Trainer:
    def __init__(self, model: Model, examples: EncodedExamples, concept: Concept, settings: Settings) -> None:
        self.model, self.concept = model, concept
        self.settings = settings = settings.completed(model, concept)
        self.total_steps, self._batch_size = cast(int, settings.steps), cast(int, settings.batch_size)
        self._rate = cast(float, settings.learning_rate)
        self._manner = manner = settings.manner(model)
        self.pictures = 0  # seen so far
        self._example_count = len(examples.moments)
        self.objective = (
            PathObjective(model, examples, settings.seed, settings.vectors)
            if settings.objective == "path"
            else choose_objective(model, concept, settings, any(examples.captions))
        )
        self._batches = Batches(model, examples, concept, settings.vectors, settings.seed)
        self._start = start_vectors(model, settings)
        self.vectors = self._start.clone().requires_grad_()
        adam = {"betas": manner.betas, "weight_decay": manner.weight_decay}
        self.descent = Descent(model, [self.vectors], manner.is_normalised, **adam)

    @staticmethod
    def encoding(
        model: Model, examples: Examples, concept: Concept, settings: Settings, progress: Progress
    ) -> "Trainer":
        """Encodes no more of the examples than this run will see."""
        settings = settings.completed(model, concept)
        seen = examples.at_most(cast(int, settings.steps) * cast(int, settings.batch_size), settings.seed)
        encoded = encode_examples(model, seen, progress)
        refuse_other_prediction(model, encoded.moments[0, 0])
        return Trainer(model, encoded, concept, settings)

    def step(self) -> None:
        rows = 1 if self.descent.steps < (self.settings.single_share or 0) * self.total_steps else self._batch_size
        self.pictures += rows
        batch = self.objective.placed(self._batches.draw(rows, self.objective.timesteps, self._manner), self.vectors)

        def loss(start: int, end: int) -> Tensor:
            part = batch[start:end]
            with text_precision(self.model):
                states = self.model.text.states(part.ids, self.vectors)
            return self.objective.loss(part, states)

        decay = (1 + math.cos(math.pi * self.descent.steps / self.total_steps)) / 2 if self._manner.is_scheduled else 1
        with torch.enable_grad():
            self.descent.step(loss, rows, self._rate * decay)
        if self.settings.length:
            self.vectors.data = F.normalize(self.vectors.data, dim=1) * self.settings.length * self.model.text.word_norm
        elif self._manner.longest:
            self.vectors.data.renorm_(2, 0, self._manner.longest * self.model.text.word_norm)

    def run(
        self, progress: Progress = silent, until: int | None = None, phase: str = "Inverting", previews: bool = False
    ) -> None:
        while self.descent.steps < (until or self.total_steps):
            self.step()
            done = self.descent.steps
            wants_preview = (
                previews and self.concept.kind != "nudity" and done % max(self.total_steps // PREVIEWS, 20) == 0
            )
            preview = self._preview(progress, phase) if wants_preview else None
            progress(Update(phase, done, self.total_steps, self.descent.loss, preview))
        self.descent.check()

    def _preview(self, progress: Progress, phase: str) -> Tensor:
        def still_here(_: Update) -> None:  # keeps Cancel working without moving the bar
            progress(Update(phase, self.descent.steps, self.total_steps, self.descent.loss))

        embedding, sampling = Embedding(TOKEN, self.vectors.detach()), Sampling(PREVIEW_STEPS)
        return draw(self.model, self.concept.prompt(TOKEN), [self.settings.seed], sampling, embedding, still_here)[0]

    def embedding(self, name: str) -> Embedding:
        model, vectors = self.model, self.vectors.detach()
        record = {
            "model_fingerprint": model.fingerprint,
            "model": {"name": model.checkpoint.name, "guard": model.guard.facts() if model.guard else None},
            "concept": asdict(self.concept),
            "settings": asdict(self.settings)
            | {
                "steps": self.descent.steps,
                "pictures": self.pictures,
                "objective": self.objective.name,
                "images": self._example_count,
                "resolution": model.resolution,
                "dtype": dtype_name(model.dtype),
            },
            "result": {
                "loss": self.descent.loss,
                "moved": (vectors - self._start).norm(dim=1).mean().item() / model.text.word_norm,
                "length": vectors.norm(dim=1).mean().item() / model.text.word_norm,
            },
        }
        return Embedding(
            token_for(name), vectors.cpu().clone(), record, model.text.widths[0] if model.text.widths[1:] else None
        )


def text_precision(model: Model) -> torch.autocast:
    """A CPU multiplies bf16 five times as fast as fp32. It keeps a copy of the encoder, so only if there is room."""
    is_worth_it = (model.device.type, model.dtype) == ("cpu", torch.bfloat16) and not model.unet.recomputes
    return torch.autocast("cpu", torch.bfloat16, enabled=is_worth_it)


def start_vectors(model: Model, settings: Settings) -> Tensor:
    """Copies of the start text's mean word vector at its words' length, or without a text, random directions."""
    if ids := model.text.plain_ids(settings.start or ""):
        words = model.text.words(ids)
        directions, length = words.mean(0).repeat(settings.vectors, 1), words.norm(dim=1).mean().item()
    else:
        generator = torch.Generator().manual_seed(settings.seed)
        directions = torch.randn(settings.vectors, model.text.width, generator=generator).to(model.device)
        length = model.text.word_norm
    return F.normalize(directions, dim=1) * (settings.length * model.text.word_norm if settings.length else length)
