"""Nodes that bring models, erasures and pictures in."""

from dataclasses import replace
from typing import Any

from ..cce_engine.choices import MAX_RESOLUTION
from ..cce_engine.files import stamp
from . import sockets
from .host import listings
from .host.engine import engine_node, host_progress
from .sockets import Inputs, Node, menu, real, shown, whole, wire

NO_ERASURE = "none"
ERASURE_HELP = "From models/erasures, or a checkpoint, LoRA or diffusers folder. Any published layout works."


class CCELoadErasedCheckpoint(Node):
    DESCRIPTION = "Loads a model with an erasure merged in, and shows what the erasure changed."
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
    def IS_CHANGED(cls, model: str = "", erasure: str = "", **others: Any) -> str:
        return stamp(listings.models().get(model), listings.erasures().get(erasure))

    @engine_node
    def run(self, model: str, erasure: str, weights: str = "auto") -> dict[str, Any]:
        from ..cce_engine.models.checkpoint import open_checkpoint
        from ..cce_engine.models.erasures import read_erasure
        from .host.native import host_tokenizer, native_clip, native_model, native_vae

        checkpoint = open_checkpoint(listings.find(listings.models(), model), weights, host_tokenizer())
        checkpoint, summary = replace(checkpoint, name=model), "No erasure: the model is loaded as it is."
        if erasure != NO_ERASURE:
            edit = read_erasure(listings.find(listings.erasures(), erasure), checkpoint, weights, host_progress())
            checkpoint, summary = edit.applied_to(checkpoint), edit.summary()
        if checkpoint.added_words:
            summary += " ComfyUI's prompts cannot use added tokens."
        return shown(summary, native_model(checkpoint), native_clip(checkpoint), native_vae(checkpoint), summary)


class CCEApplyErasure(Node):
    DESCRIPTION = "Patches MODEL and CLIP with an erasure, as a LoRA loader does, and shows what it changed."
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
                "strength": real(
                    1.0, 0.01, 10.0, 0.01, "How much of the edit to apply. 1: as its authors released it."
                ),
                "weights": sockets.WEIGHTS,
            },
        }

    @classmethod
    def IS_CHANGED(cls, erasure: str = "", **others: Any) -> str:
        return stamp(listings.erasures().get(erasure))

    @engine_node
    def run(self, model: Any, clip: Any, erasure: str, strength: float = 1.0, weights: str = "auto") -> dict[str, Any]:
        from .host.patching import apply_erasure

        path = listings.find(listings.erasures(), erasure)
        model, clip, summary = apply_erasure(model, clip, path, strength, weights, host_progress())
        return shown(summary, model, clip, summary)


class CCELoadImages(Node):
    DESCRIPTION = "Loads a folder of example pictures, upright and cropped square, with their caption files."
    RETURN_TYPES = ("IMAGE", "CCE_CAPTIONS")
    RETURN_NAMES = ("images", "captions")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        size_help = "The side of the squares. It never exceeds that of the largest picture."
        return {
            "required": {
                "folder": menu(listings.picture_folders(), "A folder inside ComfyUI's input folder."),
                "size": whole(512, 16, MAX_RESOLUTION, size_help, step=8),
            }
        }

    @classmethod
    def IS_CHANGED(cls, folder: str = "", **others: Any) -> str:
        return stamp(listings.picture_folders().get(folder))

    def run(self, folder: str, size: int = 512) -> dict[str, Any]:
        from ..cce_engine.pictures import load_examples
        from .host.images import to_host

        path = listings.find(listings.picture_folders(), folder)
        examples = load_examples(path, size, host_progress(), enlarge=False)
        summary = f"{len(examples.pictures)} pictures, {sum(map(bool, examples.captions))} with captions."
        return shown(summary, to_host(examples.pictures), examples.captions)
