"""A short name for a model's weights, by which files record what they were made from."""

import hashlib
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..files.tensors import LazyTensor
from .checkpoint import Checkpoint

_DIGESTS = WeakKeyDictionary[LazyTensor, bytes]()


def tensor_digest(lazy: LazyTensor, values: Tensor | None = None) -> bytes:
    """Of the fp16 values, so that a model's fp32 and fp16 copies, on disk or in a host, count as the same model.

    Each tensor is hashed once. A caller that has read it already gives its `values`.
    """
    if lazy not in _DIGESTS:
        values = lazy.read() if values is None else values
        _DIGESTS[lazy] = hashlib.sha256(values.to("cpu", torch.float16).contiguous().numpy().data).digest()
    return _DIGESTS[lazy]


def fingerprint_of(checkpoint: Checkpoint, of_vae: bool = False) -> str:
    """Of the UNet and the text encoders, or else of the VAE."""
    weights = (lazy for name, lazy in sorted(checkpoint.weights.items()) if name.startswith("vae.") == of_vae)
    return hashlib.sha256(b"".join(map(tensor_digest, weights))).hexdigest()[:16]
