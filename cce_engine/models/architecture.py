"""The shapes of a model's three networks, read from configs or derived from single-file weights."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

from ..errors import CCEError, first_line
from ..tensor_files import Weights

NETWORKS = ("unet", "text_encoder", "vae")
TOKEN_TABLE = "text_encoder.embeddings.token_embedding.weight"
LDM_UNET = "model.diffusion_model."
LDM_VAE = "first_stage_model."
LDM_TEXT = "cond_stage_model.transformer.text_model."
SD1_HEADS = 8
CLIP_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Architecture:
    """diffusers' and transformers' own configs. `vae` is empty where only a host's MODEL and CLIP are at hand."""

    unet: dict[str, Any]
    text_encoder: dict[str, Any]
    vae: dict[str, Any]

    def skeleton(self, network: str) -> Any:
        """The network without its weights."""
        try:
            with torch.device("meta"):
                if network == "text_encoder":
                    return CLIPTextModel(CLIPTextConfig(**self.text_encoder))
                return (UNet2DConditionModel if network == "unet" else AutoencoderKL).from_config(
                    getattr(self, network)
                )
        except (ValueError, TypeError, KeyError) as error:
            raise CCEError(f"The model's {network} config is not valid: {first_line(error)}") from None

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's name and shape. These names are the ones that the whole engine uses."""
        return {
            name: tuple(weight.shape)
            for network in NETWORKS
            if getattr(self, network)
            for name, weight in named_weights(network, self.skeleton(network)).items()
        }

    @property
    def vae_factor(self) -> int:
        return 2 ** (len(self.vae["block_out_channels"]) - 1)

    @property
    def resolution(self) -> int:
        return self.unet["sample_size"] * self.vae_factor

    @property
    def is_small(self) -> bool:
        return self.unet["block_out_channels"][0] < 256


def weight_name(network: str, key: str) -> str:
    """transformers 4 puts `text_model.` before the text encoder's keys, and transformers 5 does not."""
    return f"{network}.{key.removeprefix('text_model.')}"


def named_weights(network: str, module: nn.Module) -> dict[str, nn.Parameter]:
    return {weight_name(network, key): weight for key, weight in module.named_parameters()}


def derive_architecture(ldm: Weights) -> Architecture:
    """What shapes cannot tell (heads, resolution, latent scale) takes Stable Diffusion 1.x's value."""
    has_vae = any(key.startswith(LDM_VAE) for key in ldm)
    return Architecture(_derive_unet(ldm), _derive_text_encoder(ldm), _derive_vae(ldm) if has_vae else {})


def _how_many(ldm: Weights, pattern: str) -> int:
    return len(list(takewhile(lambda index: pattern.format(index) in ldm, count())))


def _derive_unet(ldm: Weights) -> dict[str, Any]:
    block = LDM_UNET + "input_blocks.{}."
    resnets = sorted(
        int(found[1]) for key in ldm if (found := re.fullmatch(block.format(r"(\d+)") + "0.out_layers.3.weight", key))
    )
    firsts = [index for index in resnets if index - 1 not in resnets]  # a downsampler stands between two levels
    attends = [block.format(index) + "1.norm.weight" in ldm for index in firsts]
    return {
        "sample_size": 64,
        "block_out_channels": [ldm[block.format(index) + "0.out_layers.3.weight"].shape[0] for index in firsts],
        "layers_per_block": len(resnets) // max(len(firsts), 1),
        "down_block_types": ["CrossAttnDownBlock2D" if flag else "DownBlock2D" for flag in attends],
        "up_block_types": ["CrossAttnUpBlock2D" if flag else "UpBlock2D" for flag in reversed(attends)],
        "cross_attention_dim": ldm[LDM_UNET + "middle_block.1.transformer_blocks.0.attn2.to_k.weight"].shape[1],
        "attention_head_dim": SD1_HEADS,  # diffusers' misnomer for the number of heads
    }


def _derive_text_encoder(ldm: Weights) -> dict[str, Any]:
    vocabulary, width = ldm[LDM_TEXT + "embeddings.token_embedding.weight"].shape
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": ldm[LDM_TEXT + "encoder.layers.0.mlp.fc1.weight"].shape[0],
        "num_hidden_layers": _how_many(ldm, LDM_TEXT + "encoder.layers.{}.mlp.fc1.weight"),
        "num_attention_heads": max(1, width // CLIP_HEAD_WIDTH),
        "max_position_embeddings": ldm[LDM_TEXT + "embeddings.position_embedding.weight"].shape[0],
        "bos_token_id": vocabulary - 2,
        "eos_token_id": vocabulary - 1,
    }


def _derive_vae(ldm: Weights) -> dict[str, Any]:
    level = LDM_VAE + "encoder.down.{}.block.0.conv2.weight"
    levels = _how_many(ldm, level)
    return {
        "latent_channels": ldm[LDM_VAE + "post_quant_conv.weight"].shape[0],
        "block_out_channels": [ldm[level.format(index)].shape[0] for index in range(levels)],
        "layers_per_block": _how_many(ldm, LDM_VAE + "encoder.down.0.block.{}.conv2.weight"),
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "scaling_factor": 0.18215,
    }
