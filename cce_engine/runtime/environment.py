"""Versions and hardware, for a bug report."""

import platform
import sys
from importlib import import_module
from pathlib import Path

import torch

from ..core.version import __version__

LIBRARIES = ("torch", "diffusers", "transformers", "safetensors", "huggingface_hub")


def environment(device: torch.device) -> dict[str, str]:
    hardware = f"{device}, {platform.machine()}, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware = f"{device}, {card.name}, {card.total_memory / 2**30:.0f} GB, capability {card.major}.{card.minor}"
    return {
        "CCE": __version__,
        "Python": f"{platform.python_version()} on {platform.platform(terse=True)}",
        "Libraries": ", ".join(f"{name} {import_module(name).__version__}" for name in LIBRARIES),
        "Device": hardware,
    }


def peak_memory(device: torch.device) -> int | None:
    """Bytes, since the process began. None where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # its cache keeps what the peak needed
    if sys.platform != "linux":
        return None
    # getrusage would count the peak of the host that started this process.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
