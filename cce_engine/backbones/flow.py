"""Rectified flow: x = (1 - sigma) x_0 + sigma noise, where sigma is the time, shifted towards the noise."""

import math

import torch
from torch import Tensor

from ..runtime.devices import send
from .process import NoiseProcess, Solver

# Pure noise is its own noise, whatever the model predicts. With this much signal, the noise still tells the velocity.
LEAST_SIGNAL = 2**-8


def shifted(t: Tensor, log_shift: float) -> Tensor:
    shift = math.exp(log_shift)
    return shift * t / (1 + (shift - 1) * t)


class RectifiedFlow(NoiseProcess):
    def __init__(self, log_shift: float, device: torch.device) -> None:
        self.log_shift, self._device = log_shift, device

    def sigmas(self, t: Tensor) -> Tensor:
        return shifted(t, self.log_shift)

    def scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        sigmas = self.sigmas(t).view(-1, 1, 1, 1)
        return (1 - sigmas).clamp(min=LEAST_SIGNAL), sigmas

    def noise_from(self, velocity: Tensor, noisy: Tensor, t: Tensor) -> Tensor:
        """The velocity is noise - x_0."""
        signal, spread = self.scales(t)
        return (noisy + signal * velocity) / (signal + spread)

    def training_weight(self, t: Tensor) -> Tensor:
        return self.velocity_weight(t)

    def plain_weight(self, t: Tensor) -> Tensor:
        return self.velocity_weight(t)

    def solver(self, name: str, steps: int, first: int = 0) -> Solver:
        """Euler's method, which is what DDIM comes to on a flow."""
        times = send(torch.linspace(1, 0, steps + 1), self._device)

        def step(index: int, latents: Tensor, noise: Tensor) -> Tensor:
            signal, spread = self.scales(times[index : index + 1])
            velocity = ((signal + spread) * noise - latents) / signal
            return latents + (self.sigmas(times[index + 1]) - spread) * velocity

        return Solver(times, step)
