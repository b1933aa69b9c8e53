"""An erasure as patches on MODEL and CLIP."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...cce_engine.core.errors import CCEError, some_of
from ...cce_engine.core.progress import Progress
from ...cce_engine.defences.adapting import defence_for
from ...cce_engine.weights.checkpoint import Checkpoint
from ...cce_engine.weights.erasures import Erasure, ErasureFacts, read_erasure, require_strength
from .defending import with_added_layers
from .native import SOURCE
from .prompts import HostEncoder, keeping_tokens
from .wires import host_keys, wired_checkpoint

APPLIED = "cce_erasures"  # the attachment that keeps each erasure's path and facts on the wire


def applied_erasures(model: Any) -> list[ErasureFacts]:
    """What our nodes merged or patched into this MODEL, in order."""
    return [facts for _, facts in model.get_attachment(APPLIED) or ()]


def record_erasure(model: Any, path: Path, facts: ErasureFacts) -> None:
    applied = model.get_attachment(APPLIED) or ()
    if any(path == earlier for earlier, _ in applied):
        raise CCEError(f"{path.name} is already applied to this model.")
    model.set_attachments(APPLIED, (*applied, (path, facts)))


def apply_erasure(
    model: Any, clip: Any, path: Path, strength: float, weights: str, progress: Progress
) -> tuple[Any, Any, Erasure]:
    require_strength(strength)
    # The edit is the difference from the unpatched weights, so it adds to LoRAs in whichever order they are wired.
    base = wired_checkpoint(model, clip, None, patched=False)
    erasure = read_erasure(path, base, weights, progress).scaled(base, strength)
    name = f"{erasure.applied_to(base).name} at strength {strength:g}"
    keys = host_keys(base.architecture)
    model, clip = model.clone(), clip.clone()
    record_erasure(model, path, erasure.facts())
    for patcher, network in ((model, "unet"), (clip.patcher, "text_encoder")):
        patches = {}
        for ours in (ours for ours in erasure.weights if ours.startswith(network)):
            key = keys[ours]
            erased = erasure.weights[ours].read()
            whole, _, *reordering = key if isinstance(key, tuple) else (key, None)  # of which it may be some rows
            if whole not in patcher.patches and not reordering:
                patches[key] = ("set", (erased.clone(),))  # exact, where adding a difference back would round
            else:
                patches[key] = ("diff", (erased.float() - base.weights[ours].read(),))
        _add(patcher, patches)
    model, clip = with_any_adapter(model, clip, erasure, base)
    return _named(model, name), clip, erasure


def with_any_adapter(model: Any, clip: Any, erasure: Erasure, base: Checkpoint) -> tuple[Any, Any]:
    """MODEL and CLIP with the part of an erasure that is no weight."""
    if not erasure.adapter:
        return model, clip
    defence, keys = defence_for(erasure.adapter), host_keys(base.architecture)
    layers = {layer: keys[f"unet.{layer}.weight"].removesuffix(".weight") for layer in erasure.adapter.layers}
    if not defence.overrides("reader"):
        return with_added_layers(model, defence, None, layers), clip
    with torch.inference_mode():  # the host's CLIP holds inference tensors
        read = defence.reader(HostEncoder(clip))
    return with_added_layers(model, defence, read, layers), keeping_tokens(clip)


def with_unet_weights(model: Any, wired: Checkpoint, tensors: dict[str, Tensor], path: Path) -> Any:
    """For weights that were trained from the wire's own, and so hold its earlier patches already."""
    model = model.clone()
    keys = host_keys(wired.architecture)
    _add(model, {keys[f"unet.{key}"]: ("set", (tensor,)) for key, tensor in tensors.items()})
    summary = f"{path.name}: {len(tensors)} tensors changed."
    facts = ErasureFacts(
        summary=summary, changed=len(tensors), strength=1.0, is_from_other_base=False, is_from_this_base=True
    )
    record_erasure(model, path, facts)
    return _named(model, f"{wired.name} + {path.name}")


def _add(patcher: Any, patches: dict[Any, Any]) -> None:
    if missed := sorted(map(str, patches.keys() - set(patcher.add_patches(patches)))):
        raise CCEError(f"ComfyUI did not take the erasure's patches for {some_of(missed)}.")


def _named(model: Any, name: str) -> Any:
    named = {"name": name, "named_patches": model.patches_uuid}  # the host renews this whenever a node adds a patch
    model.set_attachments(SOURCE, (model.get_attachment(SOURCE) or {}) | named)
    return model
