"""Training batches, drawn from latents that are encoded once and prompts that are tokenised once."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ...backbones.backbone import Backbone
from ...core.concepts import Concept
from ...core.templates import fill
from ...runtime.devices import send
from ...runtime.draws import random_indices, stratified
from ...sampling.datasets import Dataset
from .recipes import Recipe

TOKEN = "<cce-token>"  # what training prompts call the vectors; the saved file may name them otherwise


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    noise: Tensor
    t: Tensor
    ids: Tensor  # the prompts with the learned token
    named_ids: Tensor  # the same request in plain words, for the guided objectives
    weights: Tensor  # of each latent's squared error in the noise

    def error(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return ((predicted - wanted).square().mean((1, 2, 3)) * self.weights).mean()

    def __getitem__(self, part: slice) -> "Batch":
        return Batch(*(getattr(self, field.name)[part] for field in fields(self)))


class Batches:
    """All randomness comes from one CPU generator, so a seed gives the same batches on any device."""

    def __init__(self, backbone: Backbone, dataset: Dataset, concept: Concept, vectors: int, seed: int) -> None:
        self._backbone, self._dataset = backbone, dataset
        self._generator = torch.Generator().manual_seed(seed)
        self._order = torch.empty(0, dtype=torch.long)
        captions = dataset.captions or ("",) * len(dataset.moments)
        self._is_captioned = torch.tensor([bool(caption) for caption in captions])

        def captioned(caption: str) -> str:
            prompt = fill(concept.template_from(caption), TOKEN)
            fits = backbone.text.has_room(prompt, TOKEN, vectors)
            return prompt if fits else f"{TOKEN} {fill(caption, concept.name)}"

        # The templates come first, then one prompt for each picture's caption.
        prompts = [*(fill(template, TOKEN) for template in dataset.templates), *map(captioned, captions)]
        named = [concept.name] * len(dataset.templates) + [fill(caption, concept.name).strip() for caption in captions]
        self._ids = backbone.text.ids(prompts, TOKEN, vectors).cpu()
        self._named_ids = backbone.text.ids(named).cpu()

    def draw(self, count: int, recipe: Recipe, latest: float = 1.0) -> Batch:
        """At times from 0 to `latest`."""
        pictures, device, process = self._next_pictures(count), self._backbone.device, self._backbone.process
        mean, spread = self._dataset.moments[pictures].unbind(1)
        jitter, noise = torch.randn((2, *mean.shape), generator=self._generator)
        templates = random_indices(self._dataset.templates, count, self._generator)
        prompts = torch.where(self._is_captioned[pictures], len(self._dataset.templates) + pictures, templates)
        if recipe.is_scheduled:  # a density that rises with the noise, where the prompt decides most
            t = stratified(count, self._generator).sqrt()
        else:
            t = torch.rand(count, generator=self._generator)
        parts = (mean + spread * jitter, noise, latest * t, self._ids[prompts], self._named_ids[prompts])
        latents, noise, t, ids, named_ids = (send(part, device) for part in parts)
        if recipe.weight_cap is None:
            weights = process.training_weight(t)
        else:
            weights = process.velocity_weight(t).clamp(max=recipe.weight_cap)
        return Batch(latents, noise, t, ids, named_ids, weights)

    def _next_pictures(self, count: int) -> Tensor:
        """Every picture once, in random order, before any comes again."""
        while len(self._order) < count:
            epoch = torch.randperm(len(self._dataset.moments), generator=self._generator)
            self._order = torch.cat([self._order, epoch])
        pictures, self._order = self._order[:count], self._order[count:]
        return pictures
