"""Each family at full size with random weights, for checking names, parity, speed and memory."""

import math
import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from ..files.tensors import LazyTensor
from ..weights.architecture import Architecture
from ..weights.checkpoint import Checkpoint
from ..weights.flux import LATENT_SCALE, LATENT_SHIFT, FluxArchitecture
from ..weights.schedule import SD_SCHEDULE, Schedule
from ..weights.vocabulary import CLIP_VOCABULARY_SIZE, clip_tokenizer
from . import T5

SD1_ARCHITECTURE = Architecture(
    unet={
        "sample_size": 64,
        "block_out_channels": [320, 640, 1280, 1280],
        "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
        "cross_attention_dim": 768,
    },
    text_encoder={
        "vocab_size": CLIP_VOCABULARY_SIZE,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
    },
    vae={
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    },
)
OPEN_CLIP = {"vocab_size": CLIP_VOCABULARY_SIZE, "hidden_act": "gelu"}
SD2_ARCHITECTURE = Architecture(
    unet=SD1_ARCHITECTURE.unet
    | {"cross_attention_dim": 1024, "attention_head_dim": [5, 10, 20, 20], "use_linear_projection": True},
    text_encoder=OPEN_CLIP
    | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 23},
    vae=SD1_ARCHITECTURE.vae,
    padding=[0],
)
SDXL_ARCHITECTURE = Architecture(
    unet={
        "sample_size": 128,
        "block_out_channels": [320, 640, 1280],
        "down_block_types": ["DownBlock2D"] + ["CrossAttnDownBlock2D"] * 2,
        "up_block_types": ["CrossAttnUpBlock2D"] * 2 + ["UpBlock2D"],
        "transformer_layers_per_block": [1, 2, 10],
        "cross_attention_dim": 2048,
        "attention_head_dim": [5, 10, 20],
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    text_encoder=SD1_ARCHITECTURE.text_encoder,
    text_encoder_2=OPEN_CLIP
    | {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 32}
    | {"projection_dim": 1280},
    vae=SD1_ARCHITECTURE.vae | {"scaling_factor": 0.13025},
    padding=[CLIP_VOCABULARY_SIZE - 1, 0],
)
FLOW_ARCHITECTURE = FluxArchitecture(
    unet={"num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24, "attention_head_dim": 128}
    | {"guidance_embeds": True},
    text_encoder=SD1_ARCHITECTURE.text_encoder,
    text_encoder_2={
        "d_model": 4096,
        "d_ff": 10240,
        "num_heads": 64,
        "num_layers": 24,
        "feed_forward_proj": "gated-gelu",
    },
    vae=SD1_ARCHITECTURE.vae
    | {"latent_channels": 16, "scaling_factor": LATENT_SCALE, "shift_factor": LATENT_SHIFT, "sample_size": 1024}
    | {"use_quant_conv": False, "use_post_quant_conv": False},
)
ARCHITECTURES = {"sd1": SD1_ARCHITECTURE, "sd2": SD2_ARCHITECTURE, "sdxl": SDXL_ARCHITECTURE}


def random_checkpoint(architecture: Architecture = SD1_ARCHITECTURE, tokenizer: Any = None) -> Checkpoint:
    """The same weights every time, in fp16, each made only when it is read."""
    weights = {
        name: LazyTensor(shape, partial(_random_weight, name, shape)) for name, shape in architecture.shapes.items()
    }
    checkpoint = Checkpoint(
        "random", architecture, weights, tokenizer or clip_tokenizer(), Schedule.from_config(SD_SCHEDULE)
    )
    if not isinstance(architecture, FluxArchitecture):
        return checkpoint
    schedule = Schedule.from_flow_config({"use_dynamic_shifting": True})
    return replace(checkpoint, schedule=schedule, tokenizer_2=AutoTokenizer.from_pretrained(T5))


def _random_weight(name: str, shape: tuple[int, ...]) -> Tensor:
    values = torch.empty(shape).uniform_(-1, 1, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:  # biases, and the gains of norms
        return (0.05 * values + name.endswith("weight")).half()
    return values.div_(math.sqrt(math.prod(shape[1:]))).half()
