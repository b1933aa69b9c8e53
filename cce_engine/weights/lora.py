"""LoRA erasures (LECO), merged into replacement weights: W + (alpha / rank) up down."""

import math
import re
from collections import defaultdict

from torch import Tensor

from ..core.errors import CCEError, some_of
from ..files.tensors import LazyTensor, Weights
from .checkpoint import Checkpoint
from .ldm import ldm_names

LORA_KEY = re.compile(r"(?P<layer>.+)\.(?P<part>lora_down|lora_up|lora_A|lora_B|lora\.down|lora\.up|alpha)(\.weight)?")
PARTS = {"lora_down": "down", "lora_A": "down", "lora.down": "down", "alpha": "alpha"}


def is_lora(tensors: Weights) -> bool:
    return any("lora" in name for name in tensors)


def merge_lora(source: str, tensors: Weights, base: Checkpoint) -> Weights:
    targets = _layer_spellings(base)
    layers: dict[str, Weights] = defaultdict(dict)
    unmatched = []
    for key, tensor in tensors.items():
        found = LORA_KEY.fullmatch(key)
        if found and (target := targets.get(found["layer"].replace(".", "_"))):
            layers[target][PARTS.get(found["part"], "up")] = tensor
        else:
            unmatched.append(key)
    if unmatched:
        raise CCEError(f"The LoRA {source} has keys that match nothing in {base.name}: {some_of(unmatched)}.")
    return {name: _merged(source, name, base.weights[name], parts) for name, parts in layers.items()}


def _layer_spellings(base: Checkpoint) -> dict[str, str]:
    """kohya's and PEFT's names for each layer, with underscores for dots."""
    spellings: dict[str, str] = {}
    for name, ldm in ldm_names(base.architecture).items():
        if not name.endswith(".weight") or name.startswith("vae."):
            continue
        network, layer = name.removesuffix(".weight").split(".", 1)
        if network == "unet":
            original = ldm.removesuffix(".weight").removeprefix("model.diffusion_model.")
            known = [f"lora_unet_{layer}", f"lora_unet_{original}", f"unet_{layer}", layer]
        else:
            starts = (network, *(("lora_te", "lora_te1") if network == "text_encoder" else ("lora_te2",)))
            known = [f"{start}_{inner}{layer}" for start in starts for inner in ("text_model_", "")]
        spellings |= {spelling.replace(".", "_"): name for spelling in known}
    return spellings


def _merged(source: str, name: str, weight: LazyTensor, parts: Weights) -> LazyTensor:
    if "down" not in parts or "up" not in parts:
        raise CCEError(f"The LoRA {source} has only one of the two matrices for {name}.")
    down, up = parts["down"], parts["up"]
    rank = down.shape[0] if down.shape else 0
    found = (up.shape[:1], math.prod(up.shape[1:]), math.prod(down.shape[1:]))
    if not rank or found != (weight.shape[:1], rank, math.prod(weight.shape[1:])):
        shapes = f"{list(up.shape)} and {list(down.shape)}"
        raise CCEError(f"In {source}, the shapes {shapes} do not make the shape of {name}, {list(weight.shape)}.")

    def read() -> Tensor:
        scale = parts["alpha"].read().item() / rank if "alpha" in parts else 1.0
        update = up.read().float().flatten(1) @ down.read().float().flatten(1)
        return weight.read().float() + scale * update.view(weight.shape)

    return LazyTensor(weight.shape, read)
