"""Which weights an edit really changed, beyond the rounding between copies in different precisions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import CCEError
from ..core.progress import Progress, Update, silent
from ..files.tensors import Weights

CHUNK = 1 << 18  # values compared at a time: few enough to stay in the processor's cache
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
LAYER_GROUPS = {
    "text_encoder": "text encoder",
    "vae.": "VAE",
    ".attn2.": "cross-attention",
    ".attn1.": "self-attention",
    ".attn.": "joint attention",
    **dict.fromkeys(
        ("unet.transformer_blocks.", "unet.single_", "_embedder.", "unet.norm_out.", "unet.proj_out."),
        "other transformer layers",
    ),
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
    edited = False
    difference = size = largest = 0.0
    for before, after in zip(old.flatten().split(CHUNK), new.flatten().split(CHUNK), strict=True):
        before, after = before.float(), after.float()
        gap = (after - before).abs_()
        if not gap.max().isfinite():  # some SDXL models have NaN in a layer that is never read, and pass it on
            shared = ~(before.isfinite() | after.isfinite())
            before, after, gap = (values.masked_fill(shared, 0) for values in (before, after, gap))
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


def without_fp8_copies(base: Weights, differing: Weights) -> Weights:
    """Leaves out the tensors that are the base's rounded to fp8, or that the base's are rounded from."""
    copies = set()
    for name, tensor in differing.items():
        old, new = base[name].read().flatten(), tensor.read().flatten()
        if any(_rounds_to(old, new, dtype) or _rounds_to(new, old, dtype) for dtype in FP8):
            copies.add(name)
    # Vectors alone prove nothing: an untrained norm's ones and zeros are the fp8 copy of any small edit of them.
    if all(len(differing[name].shape) < 2 for name in copies):
        return differing
    return {name: tensor for name, tensor in differing.items() if name not in copies}


def _rounds_to(fine: Tensor, coarse: Tensor, dtype: torch.dtype) -> bool:
    """Exactly, not within a tolerance: a whole erasure can be smaller than one step of fp8."""
    cuts = list(range(256, len(fine), CHUNK))  # the short first piece settles most tensors
    for values, rounded in zip(fine.tensor_split(cuts), coarse.tensor_split(cuts), strict=True):
        values, rounded = values.float(), rounded.float()
        slack = rounding_error(values.bfloat16().float())  # either side may have been through 16 bits
        low, high = (values - slack).to(dtype).float(), (values + slack).to(dtype).float()
        if not ((rounded == low) | (rounded == high) | values.isnan()).all():
            return False
    return True


def summarise(changes: Sequence[Change]) -> str:
    if not changes:
        return "no tensor changed"
    groups = ", ".join(f"{count} in {group}" for group, count in Counter(c.group for c in changes).most_common())
    most = max(changes, key=lambda change: change.relative)
    noun = "tensor" if len(changes) == 1 else "tensors"
    return f"{len(changes)} {noun} changed ({groups}), by up to {most.relative:.2%}"
