"""What an audit needs from the host: its two models, and a place in the output folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
import torch

from ...cce_engine.auditing.journal import digest
from ...cce_engine.auditing.plan import Plan
from ...cce_engine.auditing.procedure import identity_of
from ...cce_engine.backbones.backbone import Builder, Model
from ...cce_engine.core.errors import CCEError
from ...cce_engine.files.host_folders import unfinished_or_new
from ...cce_engine.files.paths import safe_name
from ...cce_engine.weights.changes import compare
from ...cce_engine.weights.checkpoint import Checkpoint
from .routes import audits_folder
from .wires import read_wires


def audited_models(
    builder: Builder, model: Any, clip: Any, vae: Any, base_model: Any = None, base_clip: Any = None
) -> tuple[Model, Model | None]:
    checkpoint, guard = read_wires(model, clip, vae)
    if base_model is None and base_clip is None:
        tested = builder.build(checkpoint, guard)
        return tested, replace(tested, guard=None) if guard else None
    if base_model is None or base_clip is None:
        raise CCEError("Connect both base_model and base_clip: some erasures edit the text encoder.")
    original, base_guard = read_wires(base_model, base_clip, vae)
    if base_guard:
        raise CCEError("base_model has a guard on it. Connect the model as it was before the guard.")
    forms = [
        (each.architecture.shapes, each.architecture.text_layer, each.schedule.predicts_v)
        for each in (original, checkpoint)
    ]
    if forms[0] != forms[1] or not torch.allclose(original.schedule.alphas, checkpoint.schedule.alphas):
        raise CCEError(
            "The base and the tested model differ in size, clip skip or noise schedule, so they cannot be compared."
        )
    checkpoint = _sharing(checkpoint, original)
    if not guard and checkpoint.weights == original.weights:
        raise CCEError("The tested model equals the base and has no guard: no erasure is on its wires.")
    return builder.build(checkpoint, guard), builder.build(original)


def _sharing(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """Takes unchanged weights from the base, so that they are held in memory once."""
    same = {
        name: old
        for name, old in original.weights.items()
        if not compare(name, old.read(), checkpoint.weights[name].read())
    }
    return replace(checkpoint, weights=checkpoint.weights | same)


def audit_folder(tested: Model, base: Model | None, plan: Plan) -> Path:
    """Named after what the results depend on, so that a cancelled audit finds its folder again and resumes."""
    name = f"{safe_name(plan.concept.name)}-{digest(identity_of(tested, base, plan))[:8]}"
    return unfinished_or_new(audits_folder() / name)


def image_reference(path: Path) -> dict[str, str]:
    subfolder = path.parent.relative_to(folder_paths.get_output_directory()).as_posix()
    return {"filename": path.name, "subfolder": subfolder, "type": "output"}


def face_models() -> str:
    return str(Path(folder_paths.models_dir, "dlib"))
