"""The precision that a model runs in. It must not change the model under test."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.choices import DTYPES
from ..core.errors import require_choice

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in TORCH_DTYPES.items() if known == dtype)


MOST_ROUNDING = 0.2  # of an edit's size. Within this, the rounded edit keeps a cosine of 0.98 with the true one.


def dtypes_to_try(name: str, device: torch.device) -> list[torch.dtype]:
    """The precision asked for, then the finer ones. bf16 is no default: it is eight times as coarse as fp16."""
    require_choice("dtype", name, DTYPES)
    fine = [torch.float32] if device.type == "cpu" else [torch.float16, torch.float32]
    if name == "auto":
        return fine
    asked = TORCH_DTYPES[name]
    return [asked, *(dtype for dtype in fine if torch.finfo(dtype).eps < torch.finfo(asked).eps)]


def survives_rounding(edits: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype) -> bool:
    """Whether the difference between old and new weights stays much the same when both are held in `dtype`."""
    size = error = 0.0
    for old, new in edits:
        edit = new.float() - old.float()
        rounded = new.to(dtype).float() - old.to(dtype).float()
        size += edit.square().sum().item()
        error += (rounded - edit).square().sum().item()
    return error <= MOST_ROUNDING**2 * size
