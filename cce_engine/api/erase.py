"""`cce erase`: make an erasure."""

from collections.abc import Sequence
from pathlib import Path

from ..backbones.backbone import Builder, checked_resolution
from ..core.concepts import Concept
from ..core.progress import Progress, silent
from ..erasers.methods import Eraser
from ..files.paths import PathLike
from ..files.pictures import load_examples
from .invert import safetensors_output
from .sources import open_model, resolve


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
    seed: int = 0,
    resolution: int | None = None,
    weights: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Path:
    """Writes the tensors that the method changed, under diffusers' names, with a record of how they were made."""
    preserve = [preserve] if isinstance(preserve, str) else list(preserve)
    eraser = Eraser(method, steps, learning_rate, batch_size, pictures, replacement, preserve, sampling_steps, seed)
    eraser.require_use("images", images)
    target, path, checkpoint = (
        Concept(concept, kind),
        safetensors_output(out, overwrite),
        open_model(model, weights),
    )
    examples = (
        None if images is None else load_examples(resolve(images), checked_resolution(checkpoint, resolution), progress)
    )
    base = Builder(device, dtype, resolution, progress).build(checkpoint)
    eraser.run(base, target, progress, examples).save(path, overwrite)
    return path
