"""Stable Diffusion 1.x at full size with random weights, for checking names, parity, speed and memory."""

import math
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.architecture import Architecture
from ..models.checkpoint import Checkpoint
from ..models.schedule import SD_SCHEDULE, Schedule
from ..models.vocabulary import CLIP_VOCABULARY_SIZE, clip_tokenizer
from ..tensor_files import LazyTensor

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


def random_checkpoint(architecture: Architecture = SD1_ARCHITECTURE, tokenizer: Any = None) -> Checkpoint:
    """The same weights every time, in fp16, each made only when it is read."""
    weights = {
        name: LazyTensor(shape, partial(_random_weight, name, shape)) for name, shape in architecture.shapes.items()
    }
    return Checkpoint("random", architecture, weights, tokenizer or clip_tokenizer(), Schedule.from_config(SD_SCHEDULE))


def _random_weight(name: str, shape: tuple[int, ...]) -> Tensor:
    values = torch.empty(shape).uniform_(-1, 1, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:  # biases, and the gains of norms
        return (0.05 * values + name.endswith("weight")).half()
    return values.div_(math.sqrt(math.prod(shape[1:]))).half()
