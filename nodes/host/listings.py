"""What the nodes' menus offer. A name from a workflow is only ever looked up here, never joined to a path."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...cce_engine import lab
from ...cce_engine.errors import CCEError

Listing = dict[str, Path]
FOLDER_MARKS = ("model_index.json", "config.json", "eraser_weights.pt", "unet", "text_encoder")
NOT_WEIGHTS = (".txt", ".md", ".json", ".yaml", ".png", ".jpg", ".jpeg", ".webp")


def roots(kind: str) -> list[Path]:
    import folder_paths

    if kind == "erasures":
        folder_paths.add_model_folder_path(kind, os.path.join(folder_paths.models_dir, kind))
    return [Path(root) for root in folder_paths.get_folder_paths(kind)]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not path.name.startswith("."))


def _weights_under(folder: Path, depth: int = 8) -> Iterator[Path]:
    """Files of any ending (Ablating Concepts saves without one), and folders that are one model."""
    for path in _visible(folder):
        if not path.is_dir():
            if path.suffix.lower() not in NOT_WEIGHTS and not path.name.startswith("put_"):
                yield path
        elif any((path / mark).exists() for mark in FOLDER_MARKS):
            yield path
        elif depth:
            yield from _weights_under(path, depth - 1)


def _listing(kind: str, prefixed: bool) -> Listing:
    found: Listing = {}
    for root in roots(kind):
        for path in _weights_under(root):
            found.setdefault(f"{kind}/" * prefixed + path.relative_to(root).as_posix(), path)
    return found


def models() -> Listing:
    return {"lab": lab.MODEL} | _listing("checkpoints", False) | _listing("diffusers", True)


def erasures() -> Listing:
    found = {lab.DEMO_ERASURE: lab.BUNDLED[lab.DEMO_ERASURE]} | _listing("erasures", False)
    for kind in ("checkpoints", "diffusers", "diffusion_models", "loras"):
        found |= _listing(kind, True)
    return found


def picture_folders() -> Listing:
    import folder_paths

    root = Path(folder_paths.get_input_directory())
    folders = (Path(folder) for folder, _, files in os.walk(root, followlinks=True) if files)
    found = dict(sorted((path.relative_to(root).as_posix(), path) for path in folders if path != root))
    return found | {name: path for name, path in lab.BUNDLED.items() if name == lab.ZEROS and name not in found}


def prompt_lists() -> Listing:
    import folder_paths

    return {
        path.name: path
        for path in _visible(Path(folder_paths.get_input_directory()))
        if path.suffix.lower() in (".csv", ".tsv")
    }


def find(listing: Listing, name: str) -> Path:
    if name not in listing:
        raise CCEError(f"{name!r} is not in ComfyUI's folders. Press R to refresh the node's list.")
    return listing[name]
