"""Training batches, drawn from latents that are encoded once and prompts that are tokenised once."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ...backbones.backbone import Model
from ...core.concepts import Concept
from ...core.progress import Progress, Update, silent
from ...core.templates import fill
from ...files.examples import Examples
from ...files.pictures import resized
from ...runtime.optimizer import pick, stratified
from .recipes import Manner

TOKEN = "<cce-token>"  # what training prompts call the vectors; the saved file may name them otherwise


@dataclass(frozen=True)
class EncodedExamples:
    moments: Tensor  # [n, 2, channels, side, side]: keeping the spread too loses none of the VAE's sampling
    captions: tuple[str, ...]


def encode_examples(model: Model, examples: Examples, progress: Progress = silent) -> EncodedExamples:
    moments = []
    for pictures in examples.batches(model.pictures_per_pass):
        moments.append(model.encode(resized(pictures, model.resolution)).cpu())
        progress(Update("Encoding the examples", sum(map(len, moments)), len(examples)))
    return EncodedExamples(torch.cat(moments), examples.captions)


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    noise: Tensor
    timesteps: Tensor
    ids: Tensor  # the prompts with the learned token
    target_ids: Tensor  # the same request in plain words, for the guards' objectives
    weights: Tensor  # of each row's squared error in the noise

    def error(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return ((predicted - wanted).square().mean((1, 2, 3)) * self.weights).mean()

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(*(getattr(self, field.name)[rows] for field in fields(self)))


class Batches:
    """All randomness comes from one CPU generator, so a seed gives the same batches on any device."""

    def __init__(self, model: Model, examples: EncodedExamples, concept: Concept, vectors: int, seed: int) -> None:
        self._device = model.device
        self._moments = examples.moments
        self._v_weights = 1 / model.schedule.alphas.cpu()  # these turn the error in the noise into the error in v
        self._generator = torch.Generator().manual_seed(seed)
        self._order = torch.empty(0, dtype=torch.long)
        self._templates = concept.templates(model.is_lab)
        # Prompt rows: the templates, then one for each picture's caption.
        captions = examples.captions or ("",) * len(examples.moments)
        self._is_captioned = torch.tensor([bool(caption) for caption in captions])
        templates = [*self._templates, *map(concept.template_from, captions)]
        targets = [concept.name] * len(self._templates) + [fill(caption, concept.name) for caption in captions]
        self._ids = model.text.ids([fill(template, TOKEN) for template in templates], TOKEN, vectors).cpu()
        self._target_ids = model.text.ids(targets).cpu()

    def draw(self, count: int, timesteps: range, manner: Manner) -> Batch:
        pictures = self._next_pictures(count)
        mean, spread = self._moments[pictures].unbind(1)
        jitter, noise = torch.randn((2, *mean.shape), generator=self._generator)
        templates = pick(self._templates, count, self._generator)
        prompts = torch.where(self._is_captioned[pictures], len(self._templates) + pictures, templates)
        shares = (
            noisier(stratified(count, self._generator))
            if manner.is_scheduled
            else torch.rand(count, generator=self._generator)
        )
        times = (timesteps.start + shares * len(timesteps)).long().clamp(max=timesteps[-1])
        weights = self._v_weights[times].clamp(max=manner.weight_cap)
        parts = (mean + spread * jitter, noise, times, self._ids[prompts], self._target_ids[prompts], weights)
        return Batch(*(part.to(self._device, non_blocking=self._device.type == "cuda") for part in parts))

    def _next_pictures(self, count: int) -> Tensor:
        """Every picture once, in random order, before any comes again."""
        while len(self._order) < count:
            self._order = torch.cat([self._order, torch.randperm(len(self._moments), generator=self._generator)])
        pictures, self._order = self._order[:count], self._order[count:]
        return pictures


def noisier(shares: Tensor) -> Tensor:
    """Turns uniform draws into ones whose density rises in step with the noise, where the prompt decides most."""
    return shares.sqrt()
