"""Training on the latents that the sampler really visits.

Textual Inversion sees only noised examples. An erased model can denoise those well and still, from pure noise, head
for something else, where the vectors were never taught the way back.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ...backbones.conditioning import Conditioning
from ...defences.defence import guided
from ...runtime.batching import MicroBatcher
from ...sampling.datasets import Dataset
from ...sampling.pipeline import Pipeline, Sampler
from .batches import Batch
from .objectives import Objective

TRAJECTORY_STEPS = 20
TRAINED_STEPS = 8  # the first ones, which settle what the picture shows
# The loss is on a guided prediction. Vectors that are fitted without guidance count on the sampler's to blow a hint up
# into what the model never knew, and the more there are, the better they manage it.
ONE_VECTOR_GUIDANCE = 2.0
GUIDANCE_A_DOUBLING = 0.6  # of the number of vectors


class TrajectoryObjective(Objective):
    """From each latent on the learned prompt's own trajectory, under the model's defence, head for the examples."""

    name = "trajectory"

    def __init__(self, pipeline: Pipeline, dataset: Dataset, seed: int, vectors: int) -> None:
        super().__init__(pipeline.with_sampler(Sampler(TRAJECTORY_STEPS, pipeline.sampler.guidance)))
        self._examples = dataset.means.to(pipeline.backbone.device)
        self._guidance = ONE_VECTOR_GUIDANCE + GUIDANCE_A_DOUBLING * math.log2(vectors)
        self._generator = torch.Generator().manual_seed(seed)
        self._batcher = MicroBatcher(max(1, pipeline.backbone.batch_limit // 2))
        self._unused: list[tuple[Tensor, Tensor]] = []  # a latent and its time

    @torch.no_grad()
    def prepare(self, batch: Batch, vectors: Tensor) -> Batch:
        """One batch of trajectories serves TRAINED_STEPS updates, and each of its latents one of them."""
        size = len(batch.noise)
        if len(self._unused) < size:
            visited = self._batcher.run(partial(self._visit, batch, vectors), size)
            self._unused += [visited[index] for index in torch.randperm(len(visited), generator=self._generator)]
        noisy, t = map(torch.stack, zip(*self._unused[:size], strict=True))
        del self._unused[:size]
        signal, spread = self.process.scales(t)
        latents = posterior_mean(self._examples, noisy, signal, spread)
        noise = (noisy - signal * latents) / spread
        return replace(batch, latents=latents, noise=noise, t=t, weights=torch.ones_like(batch.weights))

    def _visit(self, batch: Batch, vectors: Tensor, micro_batch_size: int) -> list[tuple[Tensor, Tensor]]:
        visited = []
        for ids, noise in zip(batch.ids.split(micro_batch_size), batch.noise.split(micro_batch_size), strict=True):
            trajectory = self.pipeline.trajectory(self.pipeline.adapted.condition_ids(ids, vectors), noise)
            for latents, t in islice(trajectory, TRAINED_STEPS):
                visited += [(latent, t[0]) for latent in latents]
        return visited

    def loss(self, batch: Batch, learned: Conditioning) -> Tensor:
        noisy = self.process.add_noise(batch.latents, batch.noise, batch.t)
        learned = self.pipeline.read(learned)
        (negative,) = self.pipeline.predict_guiding(noisy, batch.t, learned, 1)
        positive = self.pipeline.predict(noisy, batch.t, learned)
        return batch.error(guided(negative, positive, self._guidance), batch.noise)


def posterior_mean(examples: Tensor, noisy: Tensor, signal: Tensor, spread: Tensor) -> Tensor:
    """E[x_0 | x_t] if x_0 is one of the examples: their mean, weighted by exp(-|x_t - signal x_0|^2 / 2 spread^2)."""
    points, signal, spread = examples.flatten(1), signal.view(-1, 1), spread.view(-1, 1)
    log_weights = (signal * noisy.flatten(1) @ points.T - (signal * points.norm(dim=1)) ** 2 / 2) / spread**2
    return (log_weights.softmax(1) @ points).view(noisy.shape)
