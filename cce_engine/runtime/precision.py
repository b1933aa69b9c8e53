"""The precision that a model runs in. It must not change the model under test."""

import logging
import re
from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.choices import DTYPES
from ..core.errors import require_choice

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BROKEN_FP16 = re.compile(r"GTX 16\d0|\bT(500|550|600|1000|1200|2000)\b|MX[45]50|CMP 30HX")  # Nvidia's cards, by name
WITHOUT_BF16 = re.compile(r"gfx(803|90[06]|10[13]\d)")  # AMD's up to RDNA2, by architecture
log = logging.getLogger("cce")


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in TORCH_DTYPES.items() if known == dtype)


MOST_ROUNDING = 0.2  # of an edit's size. Within this, the rounded edit keeps a cosine of 0.98 with the true one.


def dtypes_to_try(name: str, device: torch.device) -> list[torch.dtype]:
    """The precision asked for, then the finer ones. bf16 is no default: it is eight times as coarse as fp16."""
    require_choice("dtype", name, DTYPES)
    fine = [torch.float32] if device.type == "cpu" else [torch.float16, torch.float32]
    first = TORCH_DTYPES.get(name, fine[0])
    wanted = [first, *(dtype for dtype in fine if torch.finfo(dtype).eps < torch.finfo(first).eps)]
    usable = [dtype for dtype in wanted if _works_on(device, dtype)]
    if usable[0] != first:
        log.warning("This card cannot compute in %s, so it runs in %s.", dtype_name(first), dtype_name(usable[0]))
    return usable


def _works_on(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return True
    card = torch.cuda.get_device_properties(device)
    if dtype == torch.float16:
        return not BROKEN_FP16.search(card.name)
    return dtype != torch.bfloat16 or not WITHOUT_BF16.match(getattr(card, "gcnArchName", ""))


def survives_rounding(edits: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype) -> bool:
    """Whether the difference between old and new weights stays much the same when both are held in `dtype`."""
    size = error = 0.0
    for old, new in edits:
        edit = new.float() - old.float()
        rounded = new.to(dtype).float() - old.to(dtype).float()
        size += edit.square().sum().item()
        error += (rounded - edit).square().sum().item()
    return error <= MOST_ROUNDING**2 * size
