"""Choosing a device and a precision, and fitting work into its memory."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from ..core.choices import DTYPES
from ..core.errors import CCEError, first_line, require_choice

Result = TypeVar("Result")
TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
log = logging.getLogger("cce")


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # fails on a device that holds no data, such as meta
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CCEError(f"Cannot use the device {name!r}: {first_line(error)}") from None


def best_dtype(device: torch.device) -> torch.dtype:
    """The fastest precision that the device computes in hardware."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu":
        has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.float16 if device.type == "mps" else torch.float32


def pick_dtype(name: str, device: torch.device, small_model: bool) -> torch.dtype:
    require_choice("dtype", name, DTYPES)
    if name != "auto":
        return TORCH_DTYPES[name]
    return torch.float32 if small_model else best_dtype(device)  # tiny products gain nothing from half precision


def layout_on(device: torch.device) -> torch.memory_format:
    """A CPU convolves with the channels innermost, and attention reads pixels that way too."""
    return torch.channels_last if device.type == "cpu" else torch.contiguous_format


def room_on(device: torch.device) -> int:
    """Bytes for activations. Only CUDA tells; elsewhere running out ends the process, so the figure is cautious."""
    if device.type != "cuda":
        return 5 * 10**9
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in TORCH_DTYPES.items() if known == dtype)


def keep_freed_blocks() -> None:
    """glibc returns large freed blocks to the system, which is slow to undo, until it has once freed a larger one."""
    torch.empty(31 * 2**20, dtype=torch.uint8)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


class Splitter:
    """Runs work at the largest number of rows that fits: it halves the number when memory runs out, and keeps it."""

    def __init__(self, rows: int, last_resort: Callable[[], None] | None = None) -> None:
        self.rows = rows
        self._last_resort = last_resort

    def run(self, work: Callable[[int], Result], most: int) -> Result:
        while True:
            try:
                return work(min(self.rows, most))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()  # only here, past the handler, has the traceback let go of its tensors
            self._shrink(min(self.rows, most))

    def _shrink(self, failed: int) -> None:
        if failed > 1:
            self.rows = (failed + 1) // 2
            log.info("Out of memory: going on with %d at a time.", self.rows)
        elif self._last_resort:
            self._last_resort()
            self._last_resort = None
        else:
            raise CCEError("Out of memory even with one picture at a time. Lower the resolution or free the device.")
