"""A user's diffusers pipeline, UNet or state dict, as a checkpoint or an erasure. Their modules run as they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import diffusers
from torch import Tensor, nn

from ..core.errors import CCEError, some_of
from ..core.progress import Progress
from ..files.tensors import LazyTensor, TensorFile, Weights
from .architecture import NETWORKS, Architecture, named_weights
from .changes import changes_between, summarise
from .checkpoint import Checkpoint, corrected_unet_config
from .erasures import Erasure
from .families import require_supported, require_unet, unsupported
from .ldm import COMPILED
from .schedule import Schedule

PIPELINES = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")
PATCHES = {"forward", "s1"}  # attributes that change what a stock layer does; the second is FreeU's
OWN_LOOP = "CCE samples with its own loop, so it would test another model. Write the change as a cce_engine.Defence."
UNCHECKED = "Its safety checker is not run: an audit tests the model behind it."


def is_pipeline(source: object) -> bool:
    return hasattr(source, "components") and hasattr(source, "scheduler")


def modules_in(source: object) -> dict[str, nn.Module]:
    """By network. A path or a state dict has none."""
    if isinstance(source, nn.Module):
        return {"unet": source}
    found = {network: getattr(source, network, None) for network in NETWORKS}
    return {network: module for network, module in found.items() if isinstance(module, nn.Module)}


def live_checkpoint(pipe: Any) -> Checkpoint:
    name, modules = f"a {type(pipe).__name__} in memory", modules_in(pipe)
    if "transformer" in pipe.components:
        raise CCEError(f"CCE does not run {name}. Save it with save_pretrained, and give that folder.")
    _require_stock_loop(pipe)
    configs = {network: _config_of(network, module) for network, module in modules.items()}
    tokenizers = [getattr(pipe, part, None) for part in ("tokenizer", "tokenizer_2")]
    if missing := [part for part in ("unet", "text_encoder", "vae", "tokenizer") if getattr(pipe, part) is None]:
        raise CCEError(f"The pipeline has no {some_of(missing)}, which CCE needs.")
    if "sigma_data" in pipe.scheduler.config:
        raise unsupported(name, "a model with an EDM noise schedule")
    padding = [tokenizer.pad_token_id for tokenizer in tokenizers if tokenizer is not None]
    architecture, weights = Architecture(**configs, padding=padding), _weights_of(modules)  # type: ignore[arg-type]
    _require_usual(name, architecture, weights)
    return Checkpoint(
        name, architecture, weights, pipe.tokenizer, Schedule.from_config(pipe.scheduler.config), live=modules
    )


def _require_stock_loop(pipe: Any) -> None:
    """A subclass may add to a pipeline, but what it replaces would never be called."""
    classes = type(pipe).__mro__
    stock = next(
        (kind for kind in classes if kind.__name__ in PIPELINES and kind is getattr(diffusers, kind.__name__)), None
    )
    if stock is None:
        raise CCEError(f"{type(pipe).__name__} is not diffusers' {' or '.join(PIPELINES)}. {OWN_LOOP}")
    own = {name for holder in (pipe, *(kind for kind in classes if kind not in stock.__mro__)) for name in vars(holder)}
    if replaced := sorted(name for name in own - {"__init__"} if callable(getattr(stock, name, None))):
        raise CCEError(f"{type(pipe).__name__} has its own {some_of(replaced)}. {OWN_LOOP}")


def _config_of(network: str, module: Any) -> dict[str, Any]:
    kind = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL"}.get(network, "CLIPText")
    is_inside = any(base.__name__.startswith(kind) for layer in module.modules() for base in type(layer).__mro__)
    if not (is_inside and hasattr(module, "config")):
        raise CCEError(
            f"The {network} is a {type(module).__name__}, but CCE needs a {kind}. If it wraps one, give that."
        )
    if any(hasattr(layer, "_hf_hook") for layer in module.modules()):
        raise CCEError(f"The {network} is offloaded or split between devices. Give it whole, on one device.")
    if network == "unet":
        return corrected_unet_config(dict(module.config))
    return dict(module.config) if network == "vae" else module.config.to_dict()


def _require_usual(name: str, architecture: Architecture, weights: Weights) -> None:
    require_supported(name, weights)
    if unusual := architecture.unusual_settings():
        raise CCEError(f"The UNet of {name} is not Stable Diffusion's own kind: it has {some_of(unusual)}.")


def _weights_of(modules: Mapping[str, nn.Module]) -> Weights:
    named = (each for network, module in modules.items() for each in named_weights(network, module).items())
    return {name: _lazy(weight) for name, weight in named}


def _lazy(weight: Tensor) -> LazyTensor:
    return LazyTensor(tuple(weight.shape), partial(weight.detach().to, "cpu"))


def require_plain(base: Checkpoint) -> None:
    """A file's weights go into networks of our own, which would lack whatever the user has added to theirs."""
    for network in base.live.keys() - {"vae"}:
        stock = dict(base.architecture.skeleton(network).named_modules())
        for path, layer in base.live[network].named_modules():
            if path not in stock or _traits(layer) != _traits(stock[path]):
                raise CCEError(
                    f"The base's {network} has a hook, an adapter or a layer of its own ({path or 'at its top'}), "
                    "which an erasure from a file or a state dict would lose. Load the erasure into a copy of the "
                    "pipeline, and give that as `erased`."
                )


def _traits(layer: nn.Module) -> tuple[object, ...]:
    hooks = (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())
    own_hooks = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]
    return type(layer), type(getattr(layer, "processor", None)), own_hooks, PATCHES & vars(layer).keys()


def state_dict_file(tensors: Mapping[str, Any]) -> TensorFile:
    if others := [str(name) for name, tensor in tensors.items() if not isinstance(tensor, Tensor)]:
        raise CCEError(f"A state dict holds only tensors, but this one has something else under {some_of(others)}.")
    return TensorFile(
        "a state dict", "in memory", {name.replace(COMPILED, ""): _lazy(each) for name, each in tensors.items()}
    )


@dataclass(frozen=True)
class LiveErasure(Erasure):
    """It need not change any weight, since a hook may do the erasing."""

    tested: Checkpoint = field(kw_only=True)

    def effect(self) -> str:
        return " ".join([f"its own modules run. Among the base's weights, {summarise(self.changes)}.", *self.notes])

    def require_effect(self, base: Checkpoint) -> None:
        pass

    def scaled(self, base: Checkpoint, strength: float) -> Erasure:
        if strength != 1:
            raise CCEError("A strength scales a file or a state dict. Modules in memory run as they are.")
        return self

    def applied_to(self, base: Checkpoint) -> Checkpoint:
        return self.tested


def live_erasure(source: Any, base: Checkpoint, progress: Progress) -> LiveErasure:
    """`source` is a pipeline, or a UNet that takes the place of the base's."""
    require_unet(base.architecture.family, "Auditing modules in memory")
    tested = live_checkpoint(source) if is_pipeline(source) else _with_unet(base, source)
    if all(base.live.get(network) is module for network, module in tested.live.items()):
        raise CCEError(
            "The erased model and the base are the same modules, so one cannot be compared with the other. Give the "
            "model as it was before the erasure: its path, or a copy."
        )
    ours, theirs = (each.architecture for each in (base, tested))
    if (ours.family, ours.text_widths) != (theirs.family, theirs.text_widths):
        raise CCEError(f"The erased model is {theirs.family.name}, and is not of one shape with {base.name}.")
    shapes = {name: lazy.shape for name, lazy in base.weights.items()}
    common = {name: lazy for name, lazy in tested.weights.items() if lazy.shape == shapes.get(name)}
    changes = changes_between(
        base.weights, {n: lazy for n, lazy in common.items() if lazy is not base.weights[n]}, progress
    )
    unchanged = common.keys() - {change.name for change in changes}
    tested = replace(tested, weights=tested.weights | {name: base.weights[name] for name in unchanged})
    notes = [f"It has {others:,} other tensors."] if (others := len(tested.weights) - len(common)) else []
    notes += [UNCHECKED] if getattr(source, "safety_checker", None) is not None else []
    return LiveErasure(type(source).__name__, "in memory", {}, changes, notes, tested=tested)


def _with_unet(base: Checkpoint, unet: nn.Module) -> Checkpoint:
    name, architecture = f"{base.name} + a UNet in memory", replace(base.architecture, unet=_config_of("unet", unet))
    if architecture.unet["cross_attention_dim"] != sum(architecture.text_widths):
        raise CCEError(f"The UNet reads text of another width than {base.name} writes: they do not belong together.")
    architecture.unet["sample_size"] = base.architecture.unet["sample_size"]
    weights = {key: lazy for key, lazy in base.weights.items() if not key.startswith("unet.")} | _weights_of(
        {"unet": unet}
    )
    _require_usual(name, architecture, weights)
    return replace(
        base, name=name, architecture=architecture, weights=weights, other_weights={}, live={**base.live, "unet": unet}
    )
