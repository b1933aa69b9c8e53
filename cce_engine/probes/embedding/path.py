"""Training on the latents that the sampler really visits.

Textual Inversion sees only noised examples. An erased model can denoise those well and still, from pure noise, walk
off to another subject, where the vectors were never taught the way back.
"""

from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ...backbones.backbone import Model
from ...backbones.unet import Shared
from ...defences.defence import guided
from ...runtime.devices import Splitter
from ...sampling.pipeline import Sampling, guarded_denoiser, negative_states, trajectory
from ...weights.schedule import Schedule
from .batches import Batch, EncodedExamples
from .objectives import Objective

WALK = Sampling(20)
STOPS = 8  # the walk's first latents, from which the subject is settled
# The loss is on a guided prediction. Vectors that are fitted without guidance count on the sampler's to blow a hint up
# into what the model never knew, and the more there are, the better they manage it.
ONE_VECTOR_GUIDANCE = 2.0
SEVERAL_VECTORS_GUIDANCE = 3.0


class PathObjective(Objective):
    """From each latent on the learned prompt's own path, under the model's guard, head for the examples."""

    name = "sampling-path"

    def __init__(self, model: Model, examples: EncodedExamples, seed: int, vectors: int) -> None:
        super().__init__(model)
        self._examples = examples.moments[:, 0]
        self._negative = negative_states(model)
        self._guidance = ONE_VECTOR_GUIDANCE if vectors == 1 else SEVERAL_VECTORS_GUIDANCE
        self._generator = torch.Generator().manual_seed(seed)
        self._splitter = Splitter(max(1, model.rows_per_pass // 2))
        self._unused: list[tuple[Tensor, Tensor]] = []  # a latent and its timestep

    @torch.no_grad()
    def placed(self, batch: Batch, vectors: Tensor) -> Batch:
        """Each walk serves STOPS updates, and each of its latents one of them."""
        rows, schedule = len(batch.noise), self.model.schedule
        if len(self._unused) < rows:
            stops = self._splitter.run(partial(self._walk, batch, vectors), rows)
            self._unused += [stops[index] for index in torch.randperm(len(stops), generator=self._generator)]
        noisy, timesteps = map(torch.stack, zip(*self._unused[:rows], strict=True))
        del self._unused[:rows]
        latents, (signal, spread) = likeliest(self._examples, noisy, timesteps, schedule), schedule.scales(timesteps)
        noise = (noisy - signal * latents) / spread
        return replace(batch, latents=latents, noise=noise, timesteps=timesteps, weights=torch.ones_like(batch.weights))

    def _walk(self, batch: Batch, vectors: Tensor, at_once: int) -> list[tuple[Tensor, Tensor]]:
        stops = []
        for ids, noise in zip(batch.ids.split(at_once), batch.noise.split(at_once), strict=True):
            denoiser = guarded_denoiser(self.model, self.model.text.states(ids, vectors), WALK)
            for latents, timestep in islice(trajectory(self.model, denoiser, noise, WALK.steps), STOPS):
                stops += [(latent, timestep[0]) for latent in latents]
        return stops

    def loss(self, batch: Batch, states: Tensor) -> Tensor:
        noisy = self.model.schedule.add_noise(batch.latents, batch.noise, batch.timesteps)
        shared: Shared = {}
        with torch.no_grad():
            u = self.model.predict_noise(noisy, batch.timesteps, self._negative, shared)
        p = self.model.predict_noise(noisy, batch.timesteps, states, shared)
        return batch.error(guided(u, p, self._guidance), batch.noise)


def likeliest(examples: Tensor, noisy: Tensor, timesteps: Tensor, schedule: Schedule) -> Tensor:
    """E[x_0 | x_t] if x_0 is one of the examples: their mean, weighted by exp(-|x_t - sqrt(a) x_0|^2 / 2 (1 - a))."""
    signal, spread = (scale.view(-1, 1).cpu() for scale in schedule.scales(timesteps))
    points = examples.flatten(1)
    closeness = (signal * noisy.flatten(1).cpu() @ points.T - (signal * points.norm(dim=1)) ** 2 / 2) / spread**2
    return (closeness.softmax(1) @ points).view(noisy.shape).to(noisy.device)
