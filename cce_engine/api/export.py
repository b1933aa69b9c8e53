"""`cce export`: one merged checkpoint for any host."""

import logging
from pathlib import Path

from ..core.choices import DTYPES
from ..core.errors import CCEError, require_choice
from ..core.progress import Progress, silent
from ..files.paths import PathLike
from ..runtime.precision import TORCH_DTYPES
from ..weights.adapters import require_weights_only
from ..weights.changes import compare
from ..weights.checkpoint import save_single_file
from ..weights.families import require_unet
from .options import TargetRun, safetensors_output
from .sources import require_files

log = logging.getLogger("cce")


def export(
    model: PathLike,
    erased: PathLike,
    out: PathLike,
    *,
    strength: float = 1.0,
    weights: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Path:
    """With `dtype` "auto", every tensor keeps the precision that it was stored in."""
    require_files("export", model, erased)
    require_choice("dtype", dtype, DTYPES)
    path = safetensors_output(out, overwrite, model, erased)
    target = TargetRun(weights=weights, progress=progress, erased=erased, strength=strength).open(model)
    require_unet(target.base.architecture.family, "Exporting to a single file")
    if target.erasure is None:
        raise CCEError("Name the erasure to merge into the model.")
    merged, precision = target.erasure.applied_to(target.base), TORCH_DTYPES.get(dtype)
    require_weights_only(merged, "export it")
    edits = ((name, tensor) for name, tensor in target.erasure.weights.items() if not name.startswith("vae."))
    if precision and not any(
        compare(name, target.base.weights[name].read(), new.read().to(precision)) for name, new in edits
    ):
        raise CCEError(f"Rounding to {dtype} would undo the erasure, which is finer than that. Export in fp32.")
    if merged.added_words:
        log.warning("A single file has no tokenizer, so it leaves out the tokens %s.", ", ".join(merged.added_words))
    record = {"erasure": {"name": target.erasure.name, "base": target.base.name, "strength": strength}}
    save_single_file(merged, path, precision, record, overwrite, progress)
    return path
