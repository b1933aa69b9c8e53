"""The text encoders' names in single files, which differ by family, to and from one spelling: transformers'."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..files.tensors import LazyTensor, Weights
from .architecture import LDM_TEXT, LDM_TEXTS
from .families import SD1, SD2, SDXL, Encoder, Family

OPEN_CLIP_NAMES = {
    "token_embedding.": "embeddings.token_embedding.",
    "positional_embedding": "embeddings.position_embedding.weight",
    "transformer.resblocks.": "encoder.layers.",
    "ln_final.": "final_layer_norm.",
    ".ln_1.": ".layer_norm1.",
    ".ln_2.": ".layer_norm2.",
    ".c_fc.": ".fc1.",
    ".c_proj.": ".fc2.",
    ".attn.": ".self_attn.",
}
PROJECTION = "text_projection.weight"
SD2_LAYERS = 23  # it reads its encoder's penultimate layer, and diffusers keeps no more than those
PREFIXES = {encoder.stored: encoder for family in (SD1, SD2, SDXL) for encoder in family.encoders} | {
    "conditioner.embedders.0.model.": SD2.encoders[0],
    "cond_stage_model.transformer.": SD1.encoders[0],
}


def in_one_spelling(tensors: Weights) -> Weights:
    return dict(pair for name, tensor in tensors.items() for pair in _respelled(name, tensor))


def _respelled(name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    prefix = next((prefix for prefix in PREFIXES if name.startswith(prefix)), None)
    if prefix is None:
        yield name, tensor
        return
    encoder, key = PREFIXES[prefix], name.removeprefix(prefix)
    for ours, part in _from_open_clip(key, tensor) if encoder.is_open_clip else [(key, tensor)]:
        if not (encoder in SD2.encoders and ours.startswith(f"encoder.layers.{SD2_LAYERS}.")):
            yield LDM_TEXTS[encoder.network] + ours, part


def _from_open_clip(key: str, tensor: LazyTensor) -> list[tuple[str, LazyTensor]]:
    if key == "text_projection":
        return [(PROJECTION, _transposed(tensor))]
    for theirs, ours in OPEN_CLIP_NAMES.items():
        key = key.replace(theirs, ours)
    if ".in_proj_" not in key or not tensor.shape:
        return [(key, tensor)]
    shape = (tensor.shape[0] // 3, *tensor.shape[1:])
    return [
        (key.replace("in_proj_", f"{letter}_proj."), LazyTensor(shape, partial(_third, tensor, index)))
        for index, letter in enumerate("qkv")
    ]


def _third(tensor: LazyTensor, index: int) -> Tensor:
    return tensor.read().chunk(3)[index]


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.shape[::-1], lambda: tensor.read().t())


def as_stored(ldm: Weights, family: Family) -> Weights:
    """The reverse of `in_one_spelling`."""
    stored = {name: tensor for name, tensor in ldm.items() if not name.startswith(tuple(LDM_TEXTS.values()))}
    for encoder in family.encoders:
        weights = under(ldm, LDM_TEXTS[encoder.network])
        if family == SD2 and f"{LDM_TEXT}encoder.layers.{SD2_LAYERS - 1}.mlp.fc1.weight" in ldm:
            width = weights["final_layer_norm.weight"].shape[0]  # the hosts expect both, and use neither
            weights = with_idle_layer(weights) | {PROJECTION: LazyTensor.of(torch.eye(width, dtype=torch.float16))}
        stored |= {encoder.stored + key: tensor for key, tensor in _spelled_for(encoder, weights).items()}
    return stored


def under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def with_idle_layer(weights: Weights) -> Weights:
    """One more layer, of zeros, which passes its input on."""
    count = sum(key.endswith(".mlp.fc1.weight") for key in weights)
    return weights | {
        f"encoder.layers.{count}.{key}": LazyTensor(like.shape, partial(torch.zeros, like.shape, dtype=torch.float16))
        for key, like in under(weights, "encoder.layers.0.").items()
    }


def _spelled_for(encoder: Encoder, weights: Weights) -> Weights:
    if not encoder.is_open_clip:
        return weights
    stored = {"logit_scale": LazyTensor.of(torch.tensor(4.6055))}
    for key, tensor in weights.items():
        if key == PROJECTION:
            key, tensor = "text_projection", _transposed(tensor)
        elif re.search(r"\.[kv]_proj\.", key):
            continue
        elif ".q_proj." in key:
            parts = [weights[key.replace(".q_proj.", f".{letter}_proj.")] for letter in "qkv"]
            tensor = LazyTensor((3 * tensor.shape[0], *tensor.shape[1:]), partial(_joined, parts))
            key = key.replace("q_proj.", "in_proj_")
        for theirs, ours in OPEN_CLIP_NAMES.items():
            key = key.replace(ours, theirs)
        stored[key] = tensor
    return stored


def _joined(parts: list[LazyTensor]) -> Tensor:
    return torch.cat([part.read() for part in parts])
