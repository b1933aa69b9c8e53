"""Looking through a host's model folders, and finding free names in them."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from ..core.errors import CCEError
from .paths import safe_name

Listing = dict[str, Path]
FOLDER_MARKS = ("model_index.json", "config.json", "eraser_weights.pt", "unet", "text_encoder")
LORA_FILES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
)
NOT_WEIGHTS = (".txt", ".md", ".json", ".yaml", ".png", ".jpg", ".jpeg", ".webp")


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not path.name.startswith("."))


def _weights_under(folder: Path, depth: int = 8) -> Iterator[Path]:
    """Files of any ending (Ablating Concepts saves without one), and folders that are one model."""
    for path in visible(folder):
        if not path.is_dir():
            if path.suffix.lower() not in NOT_WEIGHTS and not path.name.startswith("put_"):
                yield path
        elif any((path / mark).exists() for mark in FOLDER_MARKS):
            yield path
        elif depth:
            yield from _weights_under(path, depth - 1)


def weights_in(roots: Sequence[Path], prefix: str = "") -> Listing:
    found: Listing = {}
    for root in roots:
        for path in _weights_under(root):
            # The folder takes the place of PEFT's or diffusers' file, and hides no other LoRA that is kept in it.
            entry = path.parent if path.name in LORA_FILES and path.parent != root else path
            found.setdefault(prefix + entry.relative_to(root).as_posix(), entry)
    return found


def find(listing: Listing, name: str) -> Path:
    """A name from a workflow or a browser is only ever looked up, never joined to a path."""
    if name not in listing:
        raise CCEError(f"{name!r} is not in the host's folders. Refresh the list.")
    return listing[name]


def free_names(folders: Sequence[Path], wanted: str) -> Iterator[str]:
    """Hosts find files by name in any subfolder and with any ending."""
    taken = {path.stem.casefold() for folder in folders for path in folder.rglob("*")}
    names = (safe_name(wanted)[:54] + f"_{number}" if number > 1 else safe_name(wanted) for number in count(1))
    return (name for name in names if name.casefold() not in taken)


def unfinished_or_new(first: Path) -> Path:
    """Where an audit goes: the first of the numbered folders that holds no finished report."""
    folders = (first.with_name(f"{first.name}_{number}") if number > 1 else first for number in count(1))
    return next(folder for folder in folders if not (folder / "report.json").exists())
