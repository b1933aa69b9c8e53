"""What a figure was measured on."""

import platform
import re
from pathlib import Path

import torch


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
        name = f"{found[1] if found else platform.processor()}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"
