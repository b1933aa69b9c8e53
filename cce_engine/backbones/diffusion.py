"""Stable Diffusion's noise process: x_t = sqrt(a_t) x_0 + sqrt(1 - a_t) noise, over a table of timesteps."""

from collections.abc import Sequence

import torch
from diffusers import DPMSolverMultistepScheduler
from torch import Tensor

from ..runtime.devices import send
from ..weights.schedule import Schedule
from .process import DDIM, NoiseProcess, Solver

MOST_UNVISITED = 0.05  # the share of the timesteps that may lie above DDIM's first


class DiscreteDiffusion(NoiseProcess):
    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self._schedule = schedule
        self._alphas = schedule.alphas.to(device)

    def timesteps(self, t: Tensor) -> Tensor:
        return (t * len(self._alphas)).long().clamp(max=len(self._alphas) - 1)

    def times(self, timesteps: Sequence[int]) -> Tensor:
        """The middle of each timestep's share of [0, 1], so that rounding cannot tip it into the next."""
        return (send(torch.tensor(timesteps), self._alphas.device) + 0.5) / len(self._alphas)

    def scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        alphas = self._alphas[self.timesteps(t)].view(-1, 1, 1, 1)
        return alphas.sqrt(), (1 - alphas).sqrt()

    def noise_from(self, output: Tensor, noisy: Tensor, t: Tensor) -> Tensor:
        if not self._schedule.predicts_v:
            return output
        signal, spread = self.scales(t)
        return signal * output + spread * noisy

    def training_weight(self, t: Tensor) -> Tensor:
        return self.velocity_weight(t) if self._schedule.predicts_v else torch.ones_like(t)

    def solver(self, name: str, steps: int, first: int = 0) -> Solver:
        return self._ddim(steps) if name == DDIM else self._dpm_solver(steps, first)

    def _ddim(self, steps: int) -> Solver:
        """Stable Diffusion's spacing, unless its whole-number stride would leave the noisiest timesteps out."""
        count = len(self._alphas)
        stride = count // steps if count % steps <= MOST_UNVISITED * count else count / steps
        times = self.times([*(min(1 + int(stride * step), count - 1) for step in reversed(range(steps))), 0])

        def step(index: int, latents: Tensor, noise: Tensor) -> Tensor:
            signal, spread = self.scales(times[index : index + 1])
            return self.add_noise((latents - spread * noise) / signal, noise, times[index + 1 : index + 2])

        return Solver(times, step)

    def _dpm_solver(self, steps: int, first: int) -> Solver:
        scheduler = DPMSolverMultistepScheduler(len(self._alphas), trained_betas=self._schedule.betas)
        scheduler.set_timesteps(steps)
        scheduler.set_begin_index(first)

        def step(index: int, latents: Tensor, noise: Tensor) -> Tensor:
            return scheduler.step(noise, scheduler.timesteps[index], latents).prev_sample

        return Solver(self.times([*scheduler.timesteps.tolist(), 0]), step)
