"""Nodes that bring models, erasures and pictures in."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cce_engine.core.choices import MAX_RESOLUTION
from ..cce_engine.core.errors import require_range
from ..cce_engine.files.host_folders import find
from . import sockets
from .host import listings
from .host.engine import engine_node
from .host.progress import host_progress
from .sockets import Inputs, Node, menu, real, shown, whole, wire

NO_ERASURE = "none"
ERASURE_HELP = "From models/erasures, or a checkpoint, LoRA or diffusers folder. Any published layout works."
STRENGTH_HELP = "How much of the edit to apply. 1: as its authors released it. Below 0: reversed. 0 is refused."


class CCELoadErasedCheckpoint(Node):
    DESCRIPTION = "Loads a model with an erasure applied, and shows what the erasure changed."
    SEARCH_ALIASES = ("unlearned model", "lab model")
    RETURN_TYPES = ("MODEL", "CLIP", "VAE", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "VAE", "changes")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": menu(listings.models(), "The model before erasure. `lab` is the small bundled one."),
                "erasure": menu([NO_ERASURE, *listings.erasures()], ERASURE_HELP),
            },
            "optional": {"weights": sockets.WEIGHTS},
        }

    @classmethod
    def files_read(cls, inputs: dict[str, Any]) -> list[Path | None]:
        return [listings.models().get(inputs.get("model", "")), listings.erasures().get(inputs.get("erasure", ""))]

    @engine_node
    def run(self, model: str, erasure: str, weights: str = "auto") -> dict[str, Any]:
        from ..cce_engine.weights.checkpoint import open_checkpoint
        from ..cce_engine.weights.erasures import read_erasure
        from .host.embeddings import checked
        from .host.native import native_model, native_vae, require_native
        from .host.native_text import host_tokenizer, native_clip
        from .host.patching import record_erasure, with_any_adapter

        checkpoint = open_checkpoint(find(listings.models(), model), weights, host_tokenizer())
        base = checkpoint = replace(checkpoint, name=model)
        require_native(base)
        edit = None
        if erasure != NO_ERASURE:
            path = find(listings.erasures(), erasure)
            edit = read_erasure(path, checkpoint, weights, host_progress())
            checkpoint = edit.applied_to(checkpoint)
        summary = edit.summary() if edit else f"No erasure: {model} is loaded as it is."
        if checkpoint.added_words:
            summary += " ComfyUI's prompts cannot use added tokens."
        loaded, clip = native_model(checkpoint, base), native_clip(checkpoint)
        if edit:
            record_erasure(loaded, path, edit.facts())
            loaded, clip = with_any_adapter(loaded, clip, edit, base)
        wires = loaded, checked(clip), native_vae(checkpoint)
        return shown(summary, *wires, summary, bars=_changed_layers(edit) if edit else [])


def _changed_layers(erasure: Any) -> list[dict[str, Any]]:
    return [
        {"label": group, "value": changed / total, "note": f"{changed} of {total}"}
        for group, (changed, total) in erasure.tally.items()
    ]


class CCEApplyErasure(Node):
    DESCRIPTION = "Patches MODEL and CLIP with an erasure, as a LoRA loader does, and shows what it changed."
    SEARCH_ALIASES = ("load erasure", "unlearning")
    RETURN_TYPES = ("MODEL", "CLIP", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "changes")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": wire("MODEL", "The model that the erasure was made from."),
                "clip": wire("CLIP", "Its text encoder. Some erasures edit this."),
                "erasure": menu(listings.erasures(), ERASURE_HELP),
            },
            "optional": {
                "strength": real(1.0, -10.0, 10.0, 0.01, STRENGTH_HELP),
                "weights": sockets.WEIGHTS,
            },
        }

    @classmethod
    def files_read(cls, inputs: dict[str, Any]) -> list[Path | None]:
        return [listings.erasures().get(inputs.get("erasure", ""))]

    @engine_node
    def run(self, model: Any, clip: Any, erasure: str, strength: float = 1.0, weights: str = "auto") -> dict[str, Any]:
        from .host.embeddings import checked
        from .host.patching import apply_erasure

        path = find(listings.erasures(), erasure)
        model, clip, edit = apply_erasure(model, clip, path, strength, weights, host_progress())
        return shown(edit.summary(), model, checked(clip), edit.summary(), bars=_changed_layers(edit))


class CCELoadImages(Node):
    DESCRIPTION = "Loads a folder of example pictures, upright and cropped square, with their caption files."
    SEARCH_ALIASES = ("upload pictures", "load image folder", "dataset")
    RETURN_TYPES = ("IMAGE", "CCE_CAPTIONS")
    RETURN_NAMES = ("images", "captions")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        size_help = "The side of the squares. It never exceeds that of the largest picture."
        return {
            "required": {
                "folder": menu(
                    listings.picture_folders(), "A folder inside ComfyUI's input folder. The button below makes one."
                ),
                "size": whole(512, 16, MAX_RESOLUTION, size_help, step=8),
            }
        }

    @classmethod
    def files_read(cls, inputs: dict[str, Any]) -> list[Path | None]:
        return [listings.picture_folders().get(inputs.get("folder", ""))]

    def run(self, folder: str, size: int = 512) -> dict[str, Any]:
        from ..cce_engine.files.pictures import largest_side, list_pictures, load_examples, to_pil
        from .host.images import examples_to_host, require_room
        from .host.panels import FOLDER_PICTURES, strip

        path = find(listings.picture_folders(), folder)
        require_range("The size", size, 16, MAX_RESOLUTION)
        files = list_pictures(path)
        side = largest_side(files, size)
        require_room(len(files), side)
        examples = load_examples(path, side, host_progress())
        summary = f"{folder}: {len(examples)} pictures, {sum(map(bool, examples.captions))} with captions."
        pictures = strip([to_pil(picture) for picture in next(examples.batches(FOLDER_PICTURES))], FOLDER_PICTURES)
        return shown(summary, examples_to_host(examples), examples.captions, pictures=pictures)
