"""`cce erase`: make an erasure."""

from collections.abc import Sequence
from pathlib import Path

import torch
from typing_extensions import Unpack

from ..backbones.backbone import Backbone
from ..core.concepts import Concept
from ..core.progress import Progress
from ..erasers.methods import Eraser, Patch
from ..files.examples import Examples
from ..files.paths import PathLike
from ..weights.adapters import require_weights_only
from .domains import domain_of, usual_settings
from .options import Run, RunOptions, safetensors_output
from .sources import open_model


@torch.inference_mode(False)
def erase(
    model: PathLike,
    method: str,
    concept: str,
    out: PathLike,
    *,
    kind: str = "object",
    replacement: str | None = None,
    preserve: Sequence[str] = (),
    images: PathLike | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    pictures: int | None = None,
    sampling_steps: int | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Writes the tensors that the method changed, under diffusers' names, with a record of how they were made."""
    run, unwanted = Run(**options), Concept(concept, kind)
    preserve = [preserve] if isinstance(preserve, str) else list(preserve)
    eraser = Eraser(method, steps, learning_rate, batch_size, pictures, replacement, preserve, sampling_steps, run.seed)
    eraser.require_use("images", images)
    path = safetensors_output(out, run.overwrite, model)
    checkpoint = open_model(model, run.weights)
    examples = run.examples(images, checkpoint)
    run_eraser(eraser, run.loader().load(checkpoint), unwanted, run.progress, examples).save(path, run.overwrite)
    return path


def run_eraser(
    eraser: Eraser, base: Backbone, concept: Concept, progress: Progress, examples: Examples | None = None
) -> Patch:
    """On a model in memory."""
    require_weights_only(base.checkpoint, "erase from it")
    usual = usual_settings(eraser.method, base.checkpoint)
    return eraser.run(base, concept, domain_of(base.checkpoint), usual, progress, examples)
