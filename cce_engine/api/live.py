"""Lending a user's modules to a verb, and handing them back as they were."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from ..core.errors import CCEError
from ..runtime.devices import pick_device
from ..runtime.precision import TORCH_DTYPES, dtype_name
from ..weights.live import modules_in

SWITCHES = ("training", "gradient_checkpointing", "_gradient_checkpointing_func")  # all that a run sets on a module
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def takes_live_models(verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """If its `model` or `erased` is in memory, the verb runs on their device and in their precision."""

    @wraps(verb)
    @torch.inference_mode(False)
    def run(*arguments: Any, **options: Any) -> Result:
        given = signature(verb).bind(*arguments, **options).arguments
        sources = [modules_in(source) for source in (options.get("erased"), given["model"])]
        modules = [module for source in sources for module in source.values()]
        if not modules:
            return verb(*arguments, **options)
        unet = next((source["unet"] for source in sources if "unet" in source), modules[0])
        options |= {
            "device": _device_of(modules, options.get("device")),
            "dtype": _dtype_of(unet, options.get("dtype")),
        }
        with borrowed(modules), torch.random.fork_rng(devices=[]):
            return verb(*arguments, **options)

    return run


def _device_of(modules: Sequence[nn.Module], asked: str | None) -> str:
    devices = {str(weight.device) for weight in nn.ModuleList(modules).parameters()}
    if asked not in (None, "auto"):
        devices.add(str(pick_device(asked)))
    if len(devices) > 1 or "meta" in devices:
        raise CCEError(
            f"CCE moves none of your modules, so all must be on the device that it runs on, not on "
            f"{' and '.join(sorted(devices))}."
        )
    return devices.pop()


def _dtype_of(unet: nn.Module, asked: str | None) -> str:
    """By its first weight, since an adapter's may be finer."""
    dtype = next(unet.parameters()).dtype
    if dtype not in TORCH_DTYPES.values():
        raise CCEError(f"The UNet is in {dtype}, but CCE trains through {', '.join(TORCH_DTYPES)} only.")
    if asked not in (None, "auto", dtype_name(dtype)):
        raise CCEError(f"The UNet is in {dtype_name(dtype)}, and CCE casts none of your modules. Leave the dtype out.")
    return dtype_name(dtype)


@contextmanager
def borrowed(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Frozen, and in evaluation mode."""
    everything = nn.ModuleList(modules)
    if any(weight.is_inference() for weight in everything.parameters()):
        raise CCEError("The model was loaded under torch.inference_mode, so no gradient can pass through it.")
    switches = [
        (vars(layer), {name: vars(layer)[name] for name in SWITCHES if name in vars(layer)})
        for layer in everything.modules()
    ]
    trained = [weight for weight in everything.parameters() if weight.requires_grad]
    try:
        everything.requires_grad_(False)
        for attributes, _ in switches:
            attributes["training"] = False  # a module's own train() may do more, such as merging an adapter
        yield
    finally:
        for attributes, saved in switches:
            for name in SWITCHES:
                attributes.pop(name, None)
            attributes.update(saved)
        for weight in trained:
            weight.requires_grad_()
