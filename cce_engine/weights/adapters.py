"""Erasures that add layers to the UNet and cannot be merged into its weights: SPM and Receler."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from ..core.errors import CCEError, some_of
from ..files.tensors import TensorFile
from .checkpoint import Checkpoint
from .families import SDXL, require_family, require_unet
from .lora import is_lora

SPM, RECELER = "SPM", "Receler"
DESCRIPTIONS = {
    SPM: "an SPM erasure, which scales its LoRA anew for each prompt",
    RECELER: "a Receler erasure, which adds adapter layers to the UNet",
}
# For each layer of the UNet, and each tensor beside it: the tensor's key in the file, and its shape.
Layout = dict[str, dict[str, tuple[str, tuple[int, ...]]]]


@dataclass(frozen=True, eq=False)
class Adapter:
    method: str
    layers: Mapping[str, Mapping[str, Tensor]]  # by the UNet layer whose output they add to: down.weight, and so on
    concepts: tuple[str, ...] = ()  # SPM's, for its gate
    scale: float = 1.0

    @cached_property
    def digest(self) -> str:
        found = hashlib.sha256(ascii([self.method, list(self.layers), self.concepts, self.scale]).encode())
        for tensors in self.layers.values():
            for tensor in tensors.values():
                found.update(tensor.numpy().tobytes())
        return found.hexdigest()[:16]

    def summary(self) -> str:
        gate = f", gated by {some_of(map(repr, self.concepts))}" if self.concepts else ""
        return f"adapters on {len(self.layers)} layers{gate}"

    def scaled(self, strength: float) -> "Adapter":
        return replace(self, scale=self.scale * strength)


@dataclass(frozen=True)
class AdaptedCheckpoint(Checkpoint):
    """A backbone holds only its weights. A `Pipeline` runs the adapter."""

    adapter: Adapter = field(kw_only=True)


def adapter_of(checkpoint: Checkpoint) -> Adapter | None:
    return checkpoint.adapter if isinstance(checkpoint, AdaptedCheckpoint) else None


def with_adapter(checkpoint: Checkpoint, adapter: Adapter | None) -> Checkpoint:
    """In place of any that it has."""
    parts = {name: value for name, value in vars(checkpoint).items() if name != "adapter"}
    return AdaptedCheckpoint(**parts, adapter=adapter) if adapter else Checkpoint(**parts)


def require_weights_only(checkpoint: Checkpoint, action: str) -> None:
    if adapter := adapter_of(checkpoint):
        raise CCEError(
            f"{checkpoint.name} has {DESCRIPTIONS[adapter.method]}. That cannot be merged into weights, so CCE cannot "
            f"{action}."
        )


def adapter_method(file: TensorFile) -> str | None:
    if is_lora(file.tensors) and {"prompts", "rank"} <= file.metadata.keys():
        return SPM
    return RECELER if any(re.search(r"attentions\.\d+\.(down|up)\.weight$", name) for name in file.tensors) else None


def read_adapter(file: TensorFile, base: Checkpoint) -> Adapter:
    require_unet(base.architecture.family, f"The {adapter_method(file)} adapter {file.name}")
    require_family(file.name, file.tensors, base.architecture.family)
    adapter = _read_spm(file, base) if adapter_method(file) == SPM else _read_receler(file, base)
    if not any(tensor.any() for layer in adapter.layers.values() for name, tensor in layer.items() if "up." in name):
        raise CCEError(f"{file.name} adds only zeros to {base.name}, as an untrained {adapter.method} adapter does.")
    return adapter


def _transformer_layers(base: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The linear and convolutional layers inside the UNet's transformers, with their weights' shapes."""
    shapes = base.architecture.shapes
    found = (re.fullmatch(r"unet\.(.*\.attentions\..*)\.weight", name) for name in shapes)
    return {name[1]: shapes[name[0]] for name in found if name and len(shapes[name[0]]) > 1}


def _read_spm(file: TensorFile, base: Checkpoint) -> Adapter:
    """As in the authors' code, the header sets the scale, and each layer's own alpha is never used."""
    if base.architecture.family == SDXL:
        raise CCEError(f"{file.name} is an SPM erasure, whose authors published no gate for SDXL.")
    concepts = tuple(filter(None, map(str.strip, file.metadata["prompts"].split(","))))
    try:
        rank = int(float(file.metadata["rank"]))
        scale = (float(file.metadata["alpha"]) or rank) / rank
    except (KeyError, ValueError, ArithmeticError):
        rank, scale = 0, math.nan
    if not (concepts and math.isfinite(scale)):
        raise CCEError(f"{file.name} is an SPM erasure, but its header lacks usable prompts, rank or alpha.")
    layout: Layout = {}
    for layer, (outputs, *inputs) in _transformer_layers(base).items():
        key, up_shape = f"lora_unet_{layer.replace('.', '_')}", (outputs, rank, *inputs[1:])
        layout[layer] = {
            "down.weight": (f"{key}.lora_down.weight", (rank, *inputs)),
            "up.weight": (f"{key}.lora_up.weight", up_shape),
        }
    matrices = {name: tensor for name, tensor in file.tensors.items() if not name.endswith(".alpha")}
    return Adapter(SPM, _read_layers(replace(file, tensors=matrices), base, SPM, layout), concepts, scale)


def _read_receler(file: TensorFile, base: Checkpoint) -> Adapter:
    """One adapter for each transformer, after its cross-attention's output projection."""
    downs = (tensor.shape for name, tensor in file.tensors.items() if name.endswith("down.weight"))
    rank = next((shape[0] for shape in downs if shape), 0)
    layout: Layout = {}
    for layer, (width, *_) in _transformer_layers(base).items():
        if layer.endswith("attn2.to_out.0"):
            block = layer.split(".transformer_blocks.")[0]
            shapes = {
                "down.weight": (rank, width),
                "down.bias": (rank,),
                "up.weight": (width, rank),
                "up.bias": (width,),
            }
            layout[layer] = {name: (f"{block}.{name}", shape) for name, shape in shapes.items()}
    return Adapter(RECELER, _read_layers(file, base, RECELER, layout))


def _read_layers(file: TensorFile, base: Checkpoint, method: str, layout: Layout) -> dict[str, dict[str, Tensor]]:
    """Both methods' own loaders are strict, and so is this."""
    shapes = dict(entry for layer in layout.values() for entry in layer.values())
    faults = {
        "it lacks": [key for key in shapes if key not in file.tensors],
        "nothing matches": [key for key in file.tensors if key not in shapes],
        "the shape is wrong for": [key for key, lazy in file.tensors.items() if lazy.shape != shapes.get(key)],
    }
    for fault, keys in faults.items():
        if keys:
            raise CCEError(
                f"{file.name} is {DESCRIPTIONS[method]}, but does not fit {base.name}: {fault} {some_of(keys)}."
            )
    tensors = {key: file.tensors[key].read().float().clone() for key in shapes}
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise CCEError(f"{file.name} holds values that are not finite, in {some_of(broken)}.")
    return {layer: {name: tensors[key] for name, (key, _) in keys.items()} for layer, keys in layout.items()}
