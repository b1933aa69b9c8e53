"""Choosing a device, and asking about its memory."""

import gc

import torch
from torch import Tensor

from ..core.errors import CCEError, first_line

CARDS = {"cuda"}  # the kinds of device that have memory of their own, and tell how much is free
CAUTIOUS_ROOM = 5 * 10**9  # bytes, where a device does not tell and running out may end the process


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


def is_mps(device: torch.device) -> bool:
    return device.type == "mps"


def has_own_memory(device: torch.device) -> bool:
    return device.type in CARDS


def builds_attention_matrices(device: torch.device) -> bool:
    """Fused kernels never hold a whole one. MPS does, and keeps each for the backward pass."""
    return is_mps(device)


def room_on(device: torch.device) -> int:
    """The bytes that are free."""
    if has_own_memory(device):
        card = getattr(torch, device.type)
        return card.mem_get_info(device)[0] + card.memory_reserved(device) - card.memory_allocated(device)
    if is_mps(device) and hasattr(torch.mps, "recommended_max_memory"):
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return CAUTIOUS_ROOM


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device's work, except on MPS, where that can corrupt the copy (pytorch#189690)."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=has_own_memory(device))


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
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "invalid buffer size")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
