"""Choosing a device, and asking about its memory."""

import gc

import torch

from ..core.errors import CCEError, first_line


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # fails on a device that holds no data, such as meta
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CCEError(f"Cannot use the device {name!r}: {first_line(error)}") from None


def layout_on(device: torch.device) -> torch.memory_format:
    """A CPU convolves with the channels innermost, and attention reads pixels that way too."""
    return torch.channels_last if device.type == "cpu" else torch.contiguous_format


def room_on(device: torch.device) -> int:
    """Bytes for activations. Only CUDA tells; elsewhere running out ends the process, so the figure is cautious."""
    if device.type != "cuda":
        return 5 * 10**9
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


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
