"""Which weights an edit really changed, beyond the rounding between fp32, fp16 and bf16 copies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import CCEError
from ..core.progress import Progress, Update, silent
from ..files.tensors import Weights

CHUNK = 1 << 18  # values compared at a time: few enough to stay in the processor's cache
LAYER_GROUPS = {
    "text_encoder": "text encoder",
    "vae.": "VAE",
    ".attn2.": "cross-attention",
    ".attn1.": "self-attention",
    "unet.": "other UNet layers",
}


@dataclass(frozen=True)
class Change:
    name: str
    relative: float  # |new - old| / |old|
    largest: float  # the largest difference in any one value

    @property
    def group(self) -> str:
        return group_of(self.name)


def group_of(name: str) -> str:
    return next(group for sign, group in LAYER_GROUPS.items() if sign in name)


def rounding_error(values: Tensor) -> Tensor:
    """How far each value can be from its original, given the coarsest format that holds all of them exactly."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if torch.equal(values.to(dtype).float(), values):
            break
    # fp16's subnormal spacing counts for bf16 too, because a bf16 copy may have been made from an fp16 one.
    floor = 0 if dtype == torch.float32 else 2**-25
    return values.abs() * (torch.finfo(dtype).eps * 0.63) + floor  # half a step, and room for rounding twice


def compare(name: str, old: Tensor, new: Tensor) -> Change | None:
    if old.dtype == new.dtype and torch.equal(old, new):
        return None
    edited, difference, size, largest = False, 0.0, 0.0, 0.0
    for before, after in zip(old.flatten().split(CHUNK), new.flatten().split(CHUNK), strict=True):
        before, after = before.float(), after.float()
        gap = (after - before).abs_()
        if not (peak := gap.max()).isfinite():
            raise CCEError(f"{name} holds values that are not finite, so the weights are broken.")
        edited = edited or bool((gap > rounding_error(before) + rounding_error(after)).any())
        difference += gap.dot(gap).item()
        size += before.dot(before).item()
        largest = max(largest, peak.item())
    return Change(name, (difference / (size or difference)) ** 0.5, largest) if edited else None


def changes_between(base: Weights, edited: Weights, progress: Progress = silent) -> list[Change]:
    changes = []
    for done, (name, tensor) in enumerate(edited.items(), 1):
        if change := compare(name, base[name].read(), tensor.read()):
            changes.append(change)
        progress(Update("Comparing weights", done, len(edited)))
    return changes


def summarise(changes: Sequence[Change]) -> str:
    if not changes:
        return "no tensor changed"
    groups = ", ".join(f"{count} in {group}" for group, count in Counter(c.group for c in changes).most_common())
    most = max(changes, key=lambda change: change.relative)
    return f"{len(changes)} tensor{'s' * (len(changes) > 1)} changed ({groups}), by up to {most.relative:.2%}"
