"""A short name for a model's weights, by which files record what they were made from."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from .checkpoint import Checkpoint


def tensor_digest(tensor: Tensor) -> bytes:
    """Of the fp16 values, so that a model's fp32 and fp16 copies, on disk or in a host, count as the same model."""
    return hashlib.sha256(tensor.to("cpu", torch.float16).contiguous().numpy().data).digest()


def combined_digest(digests: Any) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def fingerprint_of(checkpoint: Checkpoint) -> str:
    """The fingerprint that a model built from this checkpoint has. It covers the UNet and the text encoder."""
    weights = sorted(checkpoint.weights.items())
    return combined_digest(tensor_digest(lazy.read()) for name, lazy in weights if not name.startswith("vae."))
