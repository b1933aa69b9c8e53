"""How a model's latents are noised and denoised. The time t runs from 0, a clean latent, to 1, pure noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

DDIM = "DDIM"
DPM_SOLVER = "DPM-Solver++"


@dataclass(frozen=True)
class Solver:
    """One sampling run."""

    times: Tensor  # [steps + 1], noisiest first
    step: Callable[[int, Tensor, Tensor], Tensor]  # (step, latents, predicted noise) -> the next latents


class NoiseProcess(ABC):
    @abstractmethod
    def scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """How much of the latent and of the noise a noisy latent holds, each [batch, 1, 1, 1]."""

    @abstractmethod
    def training_weight(self, t: Tensor) -> Tensor:
        """Turns a squared error in the noise into the loss that the model was trained on."""

    @abstractmethod
    def solver(self, name: str, steps: int, first: int = 0) -> Solver: ...

    def velocity_weight(self, t: Tensor) -> Tensor:
        """Turns a squared error in the noise into one in the velocity."""
        return self.scales(t)[0].flatten() ** -2

    def plain_weight(self, t: Tensor) -> Tensor:
        """Turns a squared error in the noise into the one that erasers, which weigh all times alike, minimise."""
        return torch.ones_like(t)

    def add_noise(self, latents: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        signal, spread = self.scales(t)
        return signal * latents + spread * noise
