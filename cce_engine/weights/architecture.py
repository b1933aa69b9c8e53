"""The shapes of a model's networks, read from configs or derived from single-file weights."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from itertools import count, takewhile
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from ..core.errors import CCEError, first_line
from ..files.tensors import Weights
from .families import SD1, SD2, SDXL, Encoder, Family, Sampling

NETWORKS = ("unet", "text_encoder", "text_encoder_2", "vae")
TOKEN_TABLE = "text_encoder.embeddings.token_embedding.weight"
LDM_UNET = "model.diffusion_model."
LDM_VAE = "first_stage_model."
LDM_TEXT = "cond_stage_model.transformer.text_model."
# Whatever a single file calls its text encoders, they are read under these prefixes and transformers' names.
LDM_TEXTS = {"text_encoder": LDM_TEXT, "text_encoder_2": "conditioner.embedders.1.transformer.text_model."}
SD1_HEADS = 8
CLIP_HEAD_WIDTH = 64
SIZE_WIDTH = 256  # of each of the six sizes that SDXL is told
# The UNet settings that a single file can carry, and the hosts follow. Any other must be at diffusers' default.
FOLLOWED = re.compile(
    r"sample_size|(down|up)_block_types|block_out_channels|(reverse_)?(transformer_)?layers_per_block|norm_\w+"
    r"|cross_attention_dim|attention_head_dim|use_linear_projection|upcast_attention|dropout|flip_sin_to_cos|freq_shift"
    r"|addition_time_embed_dim|projection_class_embeddings_input_dim|(in|out)_channels"
)
BLOCKS = {"CrossAttnDownBlock2D", "DownBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"}


@dataclass(frozen=True)
class Architecture:
    """diffusers' and transformers' own configs. `vae` is empty where only a host's MODEL and CLIP are at hand."""

    reduced: ClassVar[tuple[str, ...]] = ("unet.",)  # the networks whose weights may be rounded to the run's precision
    unet: dict[str, Any]
    text_encoder: dict[str, Any]
    vae: dict[str, Any]
    text_encoder_2: dict[str, Any] = field(default_factory=dict)
    padding: list[int] = field(default_factory=list)  # each encoder's padding token; empty for the tokenizer's own
    text_layer: int = -2  # the hidden states that SDXL reads

    @property
    def family(self) -> Family:
        return SDXL if self.text_encoder_2 else SD2 if self.unet.get("use_linear_projection") else SD1

    @property
    def sampling(self) -> Sampling:
        return Sampling()

    @property
    def networks(self) -> list[str]:
        return [network for network in NETWORKS if getattr(self, network)]

    @property
    def text_widths(self) -> tuple[int, ...]:
        return tuple(getattr(self, encoder.network)["hidden_size"] for encoder in self.family.encoders)

    def unusual_settings(self) -> list[str]:
        usual = {name: known.default for name, known in signature(UNet2DConditionModel.__init__).parameters.items()}
        usual["addition_embed_type"] = "text_time" if self.text_encoder_2 else None
        config = self.skeleton("unet").config
        checked = (name for name in usual if name != "self" and not FOLLOWED.fullmatch(name))
        unusual = [f"{name} = {config[name]}" for name in checked if (config[name] or None) != (usual[name] or None)]
        return unusual + sorted({*config["down_block_types"], *config["up_block_types"]} - BLOCKS)

    def skeleton(self, network: str) -> Any:
        """The network without its weights."""
        try:
            with torch.device("meta"):
                return self._new(network)
        except (ValueError, TypeError, KeyError) as error:
            raise CCEError(f"The model's {network} config is not valid: {first_line(error)}") from None

    def _new(self, network: str) -> Any:
        if network in LDM_TEXTS:
            kind = CLIPTextModel if network == "text_encoder" else CLIPTextModelWithProjection
            return kind(CLIPTextConfig(**getattr(self, network)))
        return (UNet2DConditionModel if network == "unet" else AutoencoderKL).from_config(getattr(self, network))

    def stays_as_stored(self, name: str) -> bool:
        """Whether this weight is held in its stored precision, and converted at each use."""
        return False

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's name and shape. These names are the ones that the whole engine uses."""
        return {
            name: tuple(weight.shape)
            for network in self.networks
            for name, weight in named_weights(network, self.skeleton(network)).items()
        }

    @property
    def vae_factor(self) -> int:
        return 2 ** (len(self.vae["block_out_channels"]) - 1)

    @property
    def resolution(self) -> int:
        return self.unet["sample_size"] * self.vae_factor

    @property
    def resolution_step(self) -> int:
        return self.vae_factor

    def kept_values(self, side: int) -> int:
        """About how many activations one latent of this side keeps for the backward pass."""
        widths, resnets = self.unet["block_out_channels"], 2 * self.unet.get("layers_per_block", 2) + 1
        levels = enumerate(zip(widths, self.depths, strict=True))
        return sum((side >> level) ** 2 * width * resnets * (7 + 23 * depth) for level, (width, depth) in levels)

    @property
    def depths(self) -> list[int]:
        """The layers in each level's transformers; 0 where it has none."""
        kinds, layers = self.unet["down_block_types"], self.unet.get("transformer_layers_per_block", 1)
        layers = [layers] * len(kinds) if isinstance(layers, int) else layers
        return [depth if kind.startswith("CrossAttn") else 0 for kind, depth in zip(kinds, layers, strict=True)]


def weight_name(network: str, key: str) -> str:
    """transformers 4 puts `text_model.` before the text encoder's keys, and transformers 5 does not."""
    return f"{network}.{key.removeprefix('text_model.')}"


def named_weights(network: str, module: nn.Module) -> dict[str, nn.Parameter]:
    return {weight_name(network, key): weight for key, weight in module.named_parameters()}


def derive_architecture(ldm: Weights) -> Architecture:
    """What shapes cannot tell (heads, resolution, latent scale) takes the family's value."""
    is_linear = len(ldm[LDM_UNET + "middle_block.1.proj_in.weight"].shape) == 2
    family = SDXL if LDM_UNET + "label_emb.0.0.weight" in ldm else SD2 if is_linear else SD1
    texts = {encoder.network: derive_text_encoder(ldm, encoder) for encoder in family.encoders}
    return Architecture(
        unet=_derive_unet(ldm, family),
        vae=derive_vae(ldm, family) if any(key.startswith(LDM_VAE) for key in ldm) else {},
        text_encoder=texts["text_encoder"],
        text_encoder_2=texts.get("text_encoder_2", {}),
        padding=[0 if encoder.is_open_clip else texts[encoder.network]["eos_token_id"] for encoder in family.encoders],
    )


def how_many(ldm: Weights, pattern: str) -> int:
    return len(list(takewhile(lambda index: pattern.format(index) in ldm, count())))


def _derive_unet(ldm: Weights, family: Family) -> dict[str, Any]:
    block = LDM_UNET + "input_blocks.{}."
    resnets = sorted(
        int(found[1]) for key in ldm if (found := re.fullmatch(block.format(r"(\d+)") + "0.out_layers.3.weight", key))
    )
    firsts = [index for index in resnets if index - 1 not in resnets]  # a downsampler stands between two levels
    layer = "1.transformer_blocks.{}.norm1.weight"
    depths = [how_many(ldm, block.format(index) + layer) for index in firsts]
    widths = [ldm[block.format(index) + "0.out_layers.3.weight"].shape[0] for index in firsts]
    heads = [max(1, width // family.head_width) for width in widths] if family.head_width else SD1_HEADS
    config = {
        "sample_size": family.sample_size,
        "block_out_channels": widths,
        "layers_per_block": len(resnets) // max(len(firsts), 1),
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        "up_block_types": ["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in reversed(depths)],
        "cross_attention_dim": ldm[LDM_UNET + "middle_block.1.transformer_blocks.0.attn2.to_k.weight"].shape[1],
        "attention_head_dim": heads,  # diffusers' misnomer for the number of heads
        "use_linear_projection": family != SD1,
    }
    if family != SDXL:
        return config
    middle = how_many(ldm, LDM_UNET + "middle_block." + layer)
    return config | {
        "transformer_layers_per_block": [max(depth, 1) for depth in (*depths[:-1], middle)],
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": SIZE_WIDTH,
        "projection_class_embeddings_input_dim": ldm[LDM_UNET + "label_emb.0.0.weight"].shape[1],
    }


def derive_text_encoder(ldm: Weights, encoder: Encoder) -> dict[str, Any]:
    prefix = LDM_TEXTS[encoder.network]
    vocabulary, width = ldm[prefix + "embeddings.token_embedding.weight"].shape
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "hidden_act": "gelu" if encoder.is_open_clip else "quick_gelu",
        "projection_dim": width,
        "intermediate_size": ldm[prefix + "encoder.layers.0.mlp.fc1.weight"].shape[0],
        "num_hidden_layers": how_many(ldm, prefix + "encoder.layers.{}.mlp.fc1.weight"),
        "num_attention_heads": max(1, width // CLIP_HEAD_WIDTH),
        "max_position_embeddings": ldm[prefix + "embeddings.position_embedding.weight"].shape[0],
        "bos_token_id": vocabulary - 2,
        "eos_token_id": vocabulary - 1,
    }


def derive_vae(ldm: Weights, family: Family) -> dict[str, Any]:
    level = LDM_VAE + "encoder.down.{}.block.0.conv2.weight"
    levels = how_many(ldm, level)
    return {
        "latent_channels": ldm[LDM_VAE + "decoder.conv_in.weight"].shape[1],
        "block_out_channels": [ldm[level.format(index)].shape[0] for index in range(levels)],
        "layers_per_block": how_many(ldm, LDM_VAE + "encoder.down.0.block.{}.conv2.weight"),
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "scaling_factor": family.latent_scale,
    }
