"""What the trainer minimises. Only the learned prompt's prediction depends on the vectors, so only it keeps a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...backbones.conditioning import Conditioning
from ...core.concepts import Concept
from ...defences.defence import guided
from ...sampling.pipeline import Pipeline
from .batches import Batch

WINDOW_SPAN = 0.09  # of the time, from a window's first step to its last


class Objective:
    """Textual Inversion: predict the noise that was added."""

    name = "textual-inversion"
    latest = 1.0  # the highest time that a batch may have

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.process = pipeline, pipeline.backbone.process

    def prepare(self, batch: Batch, vectors: Tensor) -> Batch:
        """The batch at the latents and times where the loss is to be taken."""
        return batch

    def loss(self, batch: Batch, learned: Conditioning) -> Tensor:
        noisy = self.process.add_noise(batch.latents, batch.noise, batch.t)
        return batch.error(self.pipeline.predict(noisy, batch.t, learned), batch.noise)


class GuidedObjective(Objective):
    """The paper's section 4.2.6: under the defence's guidance, match the concept's name under ordinary guidance."""

    name = "guided"

    def __init__(self, pipeline: Pipeline, concept: Concept, is_captioned: bool) -> None:
        super().__init__(pipeline)
        self._scale, self._is_captioned = pipeline.guidance, is_captioned
        self._name = concept.name
        # On the model's own modules, the guiding prompts share the target's batch, and often its very predictions.
        is_bare = pipeline.adapted is pipeline.backbone
        self._guiding = (pipeline.defence.negative_prompt, *pipeline.defence.extra_prompts) if is_bare else ()
        texts = ("", *self._guiding) if is_captioned else ("", *self._guiding, concept.name)
        self._fixed = {text: pipeline.backbone.condition([text]) for text in texts}  # each distinct text once

    @torch.no_grad()
    def frozen(self, noisy: Tensor, t: Tensor, batch: Batch, learned: Conditioning) -> tuple[Sequence[Tensor], Tensor]:
        """The predictions that the defence's guidance needs, and the target, which no defence has touched."""
        backbone = self.pipeline.backbone
        predicted = dict(zip(self._fixed, backbone.predict_each(noisy, t, *self._fixed.values()), strict=True))
        if self._is_captioned:
            named = backbone.predict(noisy, t, backbone.condition_ids(batch.named_ids))
        else:
            named = predicted[self._name]
        guiding = [predicted[text] for text in self._guiding] or self.pipeline.predict_guiding(noisy, t, learned)
        return guiding, guided(predicted[""], named, self._scale)

    def loss(self, batch: Batch, learned: Conditioning) -> Tensor:
        noisy = self.process.add_noise(batch.latents, batch.noise, batch.t)
        learned = self.pipeline.read(learned)
        guiding, target = self.frozen(noisy, batch.t, batch, learned)
        positive = self.pipeline.predict(noisy, batch.t, learned)
        return batch.error(self.pipeline.steady_guidance(batch.t, learned, positive, guiding), target)


class WindowObjective(GuidedObjective):
    """The paper's Algorithm 2: the defence's state builds over falling times, and the loss is taken at the last.

    The gradient is exact. Each pass is recomputed on the way back, so memory does not grow with the window.
    """

    name = "guided-window"
    latest = 1 - WINDOW_SPAN

    def loss(self, batch: Batch, learned: Conditioning) -> Tensor:
        singles = (slice(index, index + 1) for index in range(len(learned)))
        return torch.stack([self._window_loss(batch[single], learned[single]) for single in singles]).mean()

    def _window_loss(self, batch: Batch, learned: Conditioning) -> Tensor:
        defence, learned = self.pipeline.defence.strongest(), self.pipeline.read(learned)
        guidance = defence.guidance(self._scale, defence.window)
        offsets = torch.linspace(WINDOW_SPAN, 0, defence.window, device=batch.t.device).round(decimals=3)
        for step, t in enumerate((batch.t + offsets).split(1)):
            noisy = self.process.add_noise(batch.latents, batch.noise, t)
            (negative, *extra), target = self.frozen(noisy, t, batch, learned)
            positive = checkpoint(self.pipeline.predict, noisy, t, learned, use_reentrant=False)
            with self.pipeline.pass_of(learned, t, len(noisy)):
                noise = guidance(step, negative, positive, extra)
        return batch.error(noise, target)
