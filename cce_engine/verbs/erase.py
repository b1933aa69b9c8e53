"""`cce erase`: make an erasure."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..choices import ERASURE_METHODS, MAX_SEED
from ..concepts import Concept
from ..erasure.esd import default_tuning, erase_esd
from ..errors import require_choice, require_range
from ..files import PathLike
from ..models.checkpoint import open_checkpoint
from ..models.model import Builder
from ..progress import Progress, silent
from ..tensor_files import write_tensor_file
from .invert import safetensors_output


def erase(
    model: PathLike,
    method: str,
    concept: str,
    out: PathLike,
    *,
    kind: str = "object",
    steps: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    resolution: int | None = None,
    weights: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Path:
    """Writes the tensors that the method changed, under diffusers' names, with a record of how they were made."""
    require_choice("method", method, ERASURE_METHODS)
    require_range("The seed", seed, 0, MAX_SEED)
    target, path = Concept(concept, kind), safetensors_output(out, overwrite)
    base = Builder(device, dtype, resolution, progress).build(open_checkpoint(model, weights))
    given: dict[str, Any] = {"steps": steps, "learning_rate": learning_rate, "batch_size": batch_size}
    tuning = replace(
        default_tuning(method, base), **{name: value for name, value in given.items() if value is not None}
    )
    edited = erase_esd(base, target, method, tuning, seed, progress)
    record = {
        "model_fingerprint": base.fingerprint,
        "model": {"name": base.checkpoint.name},
        "concept": asdict(target),
        "settings": {"method": method, "seed": seed, **asdict(tuning)},
    }
    write_tensor_file(path, edited, "erasure", record, overwrite)
    return path
