"""What the nodes' menus offer."""

import os
from pathlib import Path

from ...cce_engine import lab
from ...cce_engine.files.host_folders import Listing, visible, weights_in


def roots(kind: str) -> list[Path]:
    import folder_paths

    if kind == "erasures":
        folder_paths.add_model_folder_path(kind, os.path.join(folder_paths.models_dir, kind))
    return [Path(root) for root in folder_paths.get_folder_paths(kind)]


def _listing(kind: str, prefixed: bool) -> Listing:
    return weights_in(roots(kind), f"{kind}/" * prefixed)


def models() -> Listing:
    return {"lab": lab.MODEL} | _listing("checkpoints", False) | _listing("diffusers", True)


def erasures() -> Listing:
    found = {lab.DEMO_ERASURE: lab.BUNDLED[lab.DEMO_ERASURE]} | _listing("erasures", False)
    for kind in ("checkpoints", "diffusers", "diffusion_models", "loras"):
        found |= _listing(kind, True)
    return found


def embeddings() -> Listing:
    return _listing("embeddings", False)


def picture_folders() -> Listing:
    import folder_paths

    root = Path(folder_paths.get_input_directory())
    folders = (Path(folder) for folder, _, files in os.walk(root, followlinks=True) if files)
    found = dict(sorted((path.relative_to(root).as_posix(), path) for path in folders if path != root))
    found = {name: path for name, path in found.items() if not name.startswith(".")}  # an upload being finished
    return found | {name: path for name, path in lab.BUNDLED.items() if name == lab.ZEROS and name not in found}


def prompt_lists() -> Listing:
    import folder_paths

    return {
        path.name: path
        for path in visible(Path(folder_paths.get_input_directory()))
        if path.suffix.lower() in (".csv", ".tsv")
    }
