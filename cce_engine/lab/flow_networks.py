"""The untrained networks of a lab model that is a flow transformer, and how they are saved as a diffusers pipeline."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import CLIPTextModel, CLIPTokenizer

from ..backbones.flux import velocity
from ..files.outputs import write_json
from ..weights.flux import LATENT_SCALE, LATENT_SHIFT, PIPELINE, transformer_class
from ..weights.vocabulary import END
from . import MODEL
from .captions import write_tokenizer
from .networks import TEXT_LENGTH, TEXT_WIDTH, new_text_encoder, save_text_encoder

T5_LENGTH = 48  # room for the search's 32 vectors in a template
LOG_SHIFT = 1.15  # ComfyUI's
CHANNELS, STORED_CHANNELS = 4, 16  # the lab's latents have 4; ComfyUI's loader builds only models with 16


@dataclass(frozen=True)
class FlowNetworks:
    transformer: Any
    clip: Any
    clip_tokenizer: Any
    t5: Any
    t5_tokenizer: Any

    @staticmethod
    def around(t5: Any, t5_tokenizer: Any, folder: Path, **changes: Any) -> "FlowNetworks":
        """Writes CLIP's tokenizer into `folder`. `changes` are to the transformer's config."""
        write_tokenizer(folder / "tokenizer", TEXT_LENGTH, END)
        tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer")
        clip = new_text_encoder(CLIPTextModel, tokenizer, TEXT_WIDTH, "quick_gelu").half().float()
        config = {"in_channels": 4 * CHANNELS, "num_layers": 2, "num_single_layers": 3, "num_attention_heads": 1}
        config |= {"joint_attention_dim": t5.config.d_model, "pooled_projection_dim": TEXT_WIDTH}
        transformer = transformer_class()(**config | {"guidance_embeds": True} | changes)
        t5_tokenizer.model_max_length = T5_LENGTH
        return FlowNetworks(transformer, clip.eval(), tokenizer, t5.eval(), t5_tokenizer)

    @torch.no_grad()
    def encode(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """T5's states and CLIP's pooled output."""
        t5_ids, clip_ids = (
            torch.tensor(tokenizer(texts, padding="max_length").input_ids)
            for tokenizer in (self.t5_tokenizer, self.clip_tokenizer)
        )
        return self.t5(t5_ids)[0], self.clip(clip_ids).pooler_output

    def predict(self, noisy: Tensor, sigmas: Tensor, states: Tensor, pooled: Tensor, guidance: Tensor) -> Tensor:
        return velocity(self.transformer, noisy, sigmas, states, pooled, guidance).float()

    def save(self, folder: Path) -> None:
        _widened(self.transformer, in_channels=4 * STORED_CHANNELS, out_channels=None).save_pretrained(
            folder / "transformer"
        )
        _widened_vae().save_pretrained(folder / "vae")
        save_text_encoder(self.clip, folder / "text_encoder")
        self.t5.save_pretrained(folder / "text_encoder_2")
        self.t5_tokenizer.save_pretrained(folder / "tokenizer_2")
        shifts = {"use_dynamic_shifting": True, "base_shift": LOG_SHIFT, "max_shift": LOG_SHIFT}
        diffusers.FlowMatchEulerDiscreteScheduler(**shifts).save_pretrained(folder / "scheduler")
        ours = {"transformer": type(self.transformer).__name__, "vae": "AutoencoderKL"}
        ours |= {"scheduler": "FlowMatchEulerDiscreteScheduler"}
        texts = {"text_encoder": "CLIPTextModel", "tokenizer": "CLIPTokenizer"}
        texts |= {"text_encoder_2": "T5EncoderModel", "tokenizer_2": "T5TokenizerFast"}
        index = {name: ["diffusers" if name in ours else "transformers", kind] for name, kind in (ours | texts).items()}
        write_json(folder / "model_index.json", {"_class_name": PIPELINE, **index})


def _widened(network: Any, **changes: Any) -> Any:
    """With zeros in the added rows and columns, so that it neither reads nor writes the added channels."""
    wide = type(network).from_config(network.config, **changes)
    for name, weight in wide.named_parameters():
        old = network.get_parameter(name).detach()
        weight.data.zero_()[tuple(map(slice, old.shape))] = old
    return wide


def _widened_vae() -> Any:
    """The lab's own, with the family's scale and shift undone in its 1x1 convolutions."""
    vae = diffusers.AutoencoderKL.from_pretrained(MODEL / "vae").float()
    gain = vae.config.scaling_factor / LATENT_SCALE
    wide = _widened(vae, latent_channels=STORED_CHANNELS, scaling_factor=LATENT_SCALE, shift_factor=LATENT_SHIFT)
    into, back = wide.quant_conv.requires_grad_(False), wide.post_quant_conv.requires_grad_(False)
    for moments in (into.weight, into.bias):  # the means, then the logarithms of the variances
        moments[STORED_CHANNELS:] = torch.cat([moments[CHANNELS : 2 * CHANNELS]] * (STORED_CHANNELS // CHANNELS))
        moments[CHANNELS:STORED_CHANNELS] = 0
        moments[:CHANNELS] *= gain
    into.bias += F.pad(torch.full((STORED_CHANNELS,), LATENT_SHIFT), (0, STORED_CHANNELS), value=2 * math.log(gain))
    back.weight /= gain
    back.bias -= LATENT_SHIFT * back.weight.sum((1, 2, 3))
    return wide
