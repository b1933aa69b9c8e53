"""Stable Diffusion 1.x and 2.x: one text encoder, and a UNet."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.devices import layout_on
from .backbone import Backbone
from .conditioning import Conditioning
from .diffusion import DiscreteDiffusion

# Latent pixels times first-level channels that one forward pass takes.
CPU_PASS_SIZE = 2**18
ACCELERATOR_PASS_SIZE = 2**25


@dataclass(frozen=True)
class StableDiffusion(Backbone):
    process: DiscreteDiffusion

    def condition_ids(self, ids: Tensor, vectors: Tensor | None = None) -> Conditioning:
        return Conditioning(ids, self.text.run(0, ids, vectors).last_hidden_state)

    def denoise(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        return self.process.noise_from(self.unet_output(noisy, t, conditioning), noisy, t)

    def unet_output(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        output = self.denoiser(
            noisy.to(self.dtype, memory_format=layout_on(self.device)),
            self.process.timesteps(t),
            conditioning.states.to(self.dtype),
            added_cond_kwargs=self.added_conditions(noisy, conditioning),
        ).sample
        return output.to(torch.float32, memory_format=torch.contiguous_format)

    def added_conditions(self, noisy: Tensor, conditioning: Conditioning) -> dict[str, Tensor]:
        return {}

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        side = self.resolution // self.checkpoint.architecture.vae_factor
        return self.denoiser.config.in_channels, side, side

    @property
    def batch_limit(self) -> int:
        size = self.latent_shape[1] ** 2 * self.denoiser.config.block_out_channels[0]
        room = CPU_PASS_SIZE if self.device.type == "cpu" else ACCELERATOR_PASS_SIZE
        return max(1, min(512, room // size))

    @property
    def activation_bytes(self) -> int:
        return self.checkpoint.architecture.kept_values(self.latent_shape[1]) * self.dtype.itemsize
