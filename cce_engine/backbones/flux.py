"""FLUX.1: a flow transformer that reads T5's states and CLIP's pooled output, and is told the guidance scale."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.devices import builds_attention_matrices
from ..runtime.stored_layers import use_stored_layers
from ..weights.checkpoint import Checkpoint
from ..weights.flux import PATCH
from .backbone import Backbone
from .conditioning import Conditioning
from .flow import RectifiedFlow
from .paired_text import PairedText

# Tokens times the width that one forward pass takes: of the transformer on each kind of device, and of T5.
CPU_PASS_SIZE, ACCELERATOR_PASS_SIZE, TEXT_PASS_SIZE = 2**19, 2**24, 2**22


@dataclass(frozen=True)
class Flux(Backbone):
    text: PairedText
    process: RectifiedFlow

    @staticmethod
    def parts(checkpoint: Checkpoint, encoders: list[Any], resolution: int, device: torch.device) -> dict[str, Any]:
        architecture: Any = checkpoint.architecture
        assert checkpoint.schedule.flow
        tokens = (resolution // architecture.resolution_step) ** 2
        return {
            "text": PairedText(encoders, checkpoint.tokenizer_2, {}, architecture, checkpoint.tokenizer),
            "process": RectifiedFlow(checkpoint.schedule.flow.log_shift(tokens), device),
        }

    @staticmethod
    def prepare(networks: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        use_stored_layers(networks["unet"])
        use_stored_layers(networks["text_encoder_2"])
        for block in networks["text_encoder_2"].encoder.block:
            block.layer[1].DenseReluDense.__class__ = _GatedFeedForward

    def condition_ids(self, ids: Tensor, vectors: Tensor | None = None) -> Conditioning:
        self.parking.fetch(self.text_weights)
        text, learned = self.text, None if vectors is None else vectors.to(self.device) * self.text.units
        t5_ids, clip_ids = ids.tensor_split([text.length], 1)
        batches = t5_ids.split(max(1, TEXT_PASS_SIZE // (text.length * text.widths[1])))
        states = torch.cat([text.run(1, batch, learned, all_layers=False).last_hidden_state for batch in batches])
        return Conditioning(ids, states, text.clip.run(0, clip_ids, learned).pooler_output)

    def denoise(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        self.parking.fetch(self.weights)
        assert conditioning.pooled is not None
        latents, states, pooled = (part.to(self.dtype) for part in (noisy, conditioning.states, conditioning.pooled))
        guidance = torch.full_like(t, conditioning.guidance)
        output = velocity(self.denoiser, latents, self.process.sigmas(t), states, pooled, guidance)
        return self.process.noise_from(output.float(), noisy, t)

    @property
    def settings(self) -> list[Any]:
        return [self.text.length, self.process.log_shift]

    @property
    def latent_shift(self) -> float:
        return self.vae.config.shift_factor or 0

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        side = self.resolution // self.checkpoint.architecture.vae_factor
        return self.vae.config.latent_channels, side, side

    @property
    def _tokens(self) -> int:
        return (self.latent_shape[1] // PATCH) ** 2 + self.text.length

    @property
    def batch_limit(self) -> int:
        if builds_attention_matrices(self.device):
            return 1
        most = CPU_PASS_SIZE if self.device.type == "cpu" else ACCELERATOR_PASS_SIZE
        return max(1, min(512, most // (self._tokens * self.denoiser.inner_dim)))

    @property
    def activation_bytes(self) -> int:
        config = self.denoiser.config
        matrices = (config.num_layers + config.num_single_layers) * config.num_attention_heads * 4 * self._tokens**2
        kept = self.checkpoint.architecture.kept_values(self.latent_shape[1]) * self.dtype.itemsize
        return kept + matrices * builds_attention_matrices(self.device)

    def _checkpoint_gradients(self) -> None:
        super()._checkpoint_gradients()
        if not (t5 := self.text.networks[1]).training:  # it recomputes only in training mode
            enable = getattr(t5.train(), "activation_checkpointing_enable", t5.gradient_checkpointing_enable)
            enable({"use_reentrant": False})


class _GatedFeedForward(nn.Module):
    """transformers' own rounds the activations to the precision in which the last weight is stored."""

    def forward(self: Any, x: Tensor) -> Tensor:
        return self.wo(self.act(self.wi_0(x)) * self.wi_1(x))


def velocity(
    transformer: Any, noisy: Tensor, sigmas: Tensor, states: Tensor, pooled: Tensor, guidance: Tensor
) -> Tensor:
    """The transformer reads and writes square patches of latent pixels, each placed by its row and its column."""
    patches = F.pixel_unshuffle(noisy, PATCH)
    rows, columns = (torch.arange(side, device=noisy.device) for side in patches.shape[2:])
    (output,) = transformer(
        hidden_states=patches.flatten(2).transpose(1, 2),
        encoder_hidden_states=states,
        pooled_projections=pooled,
        timestep=sigmas,
        img_ids=F.pad(torch.cartesian_prod(rows, columns), (1, 0)).float(),
        txt_ids=torch.zeros(states.shape[1], 3, device=noisy.device),
        guidance=guidance if transformer.config.guidance_embeds else None,
        return_dict=False,
    )
    return F.pixel_shuffle(output.transpose(1, 2).reshape(patches.shape), PATCH)
