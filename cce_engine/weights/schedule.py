"""The noise schedule: x_t = sqrt(a_t) x_0 + sqrt(1 - a_t) noise."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import DDIMScheduler
from torch import Tensor

from ..core.errors import CCEError

SD_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


@dataclass(frozen=True)
class Schedule:
    alphas: Tensor  # a_t, the cumulative products
    predicts_v: bool = False

    @staticmethod
    def from_config(config: dict[str, Any]) -> "Schedule":
        prediction = config.get("prediction_type", "epsilon")
        if prediction not in ("epsilon", "v_prediction"):
            raise CCEError(f"The model's prediction type {prediction!r} is not supported.")
        # A zero-terminal-SNR schedule ends at exactly 0, which sampling divides by.
        alphas = DDIMScheduler.from_config(config).alphas_cumprod.clamp(min=2**-24)
        return Schedule(alphas, prediction == "v_prediction")

    def __len__(self) -> int:
        return len(self.alphas)

    def to(self, device: torch.device) -> "Schedule":
        return replace(self, alphas=self.alphas.to(device))

    def scales(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """sqrt(a_t) and sqrt(1 - a_t), shaped to multiply latents."""
        alphas = self.alphas[timesteps].view(-1, 1, 1, 1)
        return alphas.sqrt(), (1 - alphas).sqrt()

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        signal, spread = self.scales(timesteps)
        return signal * latents + spread * noise

    def noise_from(self, output: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        if not self.predicts_v:
            return output
        signal, spread = self.scales(timesteps)
        return signal * output + spread * noisy

    def sampling_timesteps(self, steps: int) -> Tensor:
        """Stable Diffusion's DDIM spacing, noisiest first, followed by timestep 0 to land on."""
        stride = len(self) // steps
        timesteps = [min(1 + stride * step, len(self) - 1) for step in reversed(range(steps))]
        return torch.tensor([*timesteps, 0], device=self.alphas.device)

    def ddim_step(self, noisy: Tensor, noise: Tensor, now: Tensor, then: Tensor) -> Tensor:
        signal, spread = self.scales(now)
        return self.add_noise((noisy - spread * noise) / signal, noise, then)
