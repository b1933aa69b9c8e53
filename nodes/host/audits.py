"""What an audit needs from the host: its two models, and a place in the output folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import folder_paths
import torch

from ...cce_engine.auditing.setup import digest
from ...cce_engine.backbones.backbone import Backbone
from ...cce_engine.backbones.loader import Loader
from ...cce_engine.core.errors import CCEError
from ...cce_engine.defences.defence import Guard
from ...cce_engine.files.host_folders import unfinished_or_new
from ...cce_engine.files.paths import safe_name
from ...cce_engine.weights.adapters import adapter_of
from ...cce_engine.weights.changes import changes_between, without_fp8_copies
from ...cce_engine.weights.checkpoint import Checkpoint
from ...cce_engine.weights.erasures import ErasureFacts
from .patching import applied_erasures
from .routes import audits_folder
from .wires import read_wires


@dataclass(frozen=True)
class WiredModels:
    tested: Checkpoint
    base: Checkpoint | None
    guard: Guard | None

    def load(self, loader: Loader) -> tuple[Backbone, Backbone | None, Guard | None]:
        tested = loader.load(self.tested, self.base)
        return tested, loader.load(self.base) if self.base else None, self.guard


def wired_models(model: Any, clip: Any, vae: Any, base_model: Any = None, base_clip: Any = None) -> WiredModels:
    checkpoint, guard = read_wires(model, clip, vae)
    if base_model is None and base_clip is None:
        return WiredModels(checkpoint, checkpoint if guard else None, guard)
    if base_model is None or base_clip is None:
        raise CCEError("Connect both base_model and base_clip: some erasures edit the text encoder.")
    original, base_guard = read_wires(base_model, base_clip, vae)
    if base_guard:
        raise CCEError("base_model has a guard on it. Connect the model as it was before the guard.")
    forms = [
        (each.architecture.shapes, each.architecture.text_layer, each.schedule.predicts_v, each.schedule.flow)
        for each in (original, checkpoint)
    ]
    if forms[0] != forms[1] or not torch.allclose(original.schedule.alphas, checkpoint.schedule.alphas):
        raise CCEError(
            "The base and the tested model differ in size, clip skip or noise schedule, so they cannot be compared."
        )
    changed = {
        change.name: checkpoint.weights[change.name] for change in changes_between(original.weights, checkpoint.weights)
    }
    is_defended = guard or adapter_of(checkpoint) is not adapter_of(original)
    if not is_defended and not without_fp8_copies(original.weights, changed):
        raise CCEError("The tested model equals the base and has no guard: no erasure is on its wires.")
    return WiredModels(replace(checkpoint, weights=original.weights | changed), original, guard)  # they share the rest


def erasure_on(model: Any, base_model: Any) -> ErasureFacts | None:
    """What CCE's own nodes applied to the tested model and not to the base. Of several, the strength is the last's."""
    on_base = applied_erasures(base_model) if base_model else []
    applied = [facts for facts in applied_erasures(model) if facts not in on_base]
    if not applied:
        return None
    return ErasureFacts(
        summary=" ".join(facts["summary"] for facts in applied),
        changed=sum(facts["changed"] for facts in applied),
        strength=applied[-1]["strength"],
        is_from_other_base=any(facts["is_from_other_base"] for facts in applied),
        is_from_this_base=all(facts["is_from_this_base"] for facts in applied),
    )


def audit_folder(name: str, identity: dict[str, Any]) -> Path:
    """Named after what the results depend on, so that a cancelled audit finds its folder again and resumes."""
    return unfinished_or_new(audits_folder() / f"{safe_name(name)}-{digest(identity)[:8]}")


def face_models() -> str:
    return str(Path(folder_paths.models_dir, "dlib"))
