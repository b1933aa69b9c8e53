"""Stable Diffusion 1.x and 2.x: one text encoder, and a UNet."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.cpu_layers import use_cpu_layers
from ..runtime.devices import builds_attention_matrices, room_on
from ..weights.checkpoint import Checkpoint
from .backbone import Backbone
from .conditioning import Conditioning
from .diffusion import DiscreteDiffusion
from .text import TextEncoder

# Latent pixels times first-level channels that one forward pass takes.
CPU_PASS_SIZE = 2**18
ACCELERATOR_PASS_BYTES = 2**26  # the same, times the bytes of a value
LARGEST_MATRIX = 2**31  # bytes; MPS ends the process at twice as many
MATRIX_COPIES = 3  # that exist while one is computed


@dataclass(frozen=True)
class StableDiffusion(Backbone):
    process: DiscreteDiffusion

    @staticmethod
    def parts(checkpoint: Checkpoint, encoders: list[Any], resolution: int, device: torch.device) -> dict[str, Any]:
        return {
            "text": TextEncoder(encoders, checkpoint.tokenizer, checkpoint.added_words, checkpoint.architecture),
            "process": DiscreteDiffusion(checkpoint.schedule, device),
        }

    @staticmethod
    def prepare(networks: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        if "unet" in networks and device.type == "cpu":
            use_cpu_layers(networks["unet"])
            if dtype == torch.bfloat16 and torch.__version__ < "2.4":  # on threads, 2.1's SDPA aborts on the way back
                networks["unet"].set_default_attn_processor()

    def condition_ids(self, ids: Tensor, vectors: Tensor | None = None) -> Conditioning:
        self.parking.fetch(self.text_weights)
        return Conditioning(ids, self.text.run(0, ids, vectors).last_hidden_state.float(), vectors=vectors)

    def denoise(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        return self.process.noise_from(self.unet_output(noisy, t, conditioning), noisy, t)

    def unet_output(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        self.parking.fetch(self.weights)
        output = self.denoiser(  # in the form that diffusers' pipelines use, which a user's hooks expect
            noisy.to(self.dtype, memory_format=self.layout),
            self.process.timesteps(t),
            encoder_hidden_states=conditioning.states.to(self.dtype),
            added_cond_kwargs=self.added_conditions(noisy, conditioning) or None,
            return_dict=False,
        )[0]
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
        limit = (CPU_PASS_SIZE if self.device.type == "cpu" else ACCELERATOR_PASS_BYTES // self.dtype.itemsize) // size
        if matrices := self._attention_matrices():
            limit = min(limit, min(LARGEST_MATRIX, room_on(self.device) // MATRIX_COPIES) // max(matrices))
        return max(1, min(512, limit))

    @property
    def activation_bytes(self) -> int:
        kept = self.checkpoint.architecture.kept_values(self.latent_shape[1]) * self.dtype.itemsize
        return kept + sum(self._attention_matrices())

    def _attention_matrices(self) -> list[int]:
        """The bytes of each self-attention's fp32 matrix for one latent, on a device that builds them."""
        if not builds_attention_matrices(self.device):
            return []
        config, depths = self.denoiser.config, self.checkpoint.architecture.depths
        heads = config.attention_head_dim  # diffusers' misnomer
        heads = [heads] * len(depths) if isinstance(heads, int) else heads
        sizes = [4 * count * (self.latent_shape[1] >> level) ** 4 for level, count in enumerate(heads)]
        transformers = 2 * config.layers_per_block + 1
        return [size for size, depth in zip(sizes, depths, strict=True) for _ in range(transformers * depth)]
