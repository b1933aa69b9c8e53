"""The built-in judges' names. Importing this loads no heavy library."""

from pathlib import Path

from ..core.errors import CCEError

JUDGES = ("auto", "lab", "resnet-50", "dinov2", "clip", "face", "nudenet")


def require_judge(name: str) -> None:
    if name not in JUDGES and "/" not in name and not Path(name).is_dir():
        raise CCEError(f"Unknown judge {name!r}. Choose from {', '.join(JUDGES)}, or name a classifier.")
