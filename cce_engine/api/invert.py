"""`cce invert`: one training run."""

import logging
from pathlib import Path

from ..backbones.backbone import Builder, checked_resolution
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.progress import Progress, silent, without_previews
from ..defences.defence import Guard
from ..files.embeddings import Embedding
from ..files.outputs import prepare_output
from ..files.paths import PathLike, safe_name
from ..files.pictures import list_pictures, load_examples
from ..probes.embedding.recipes import Settings
from ..probes.embedding.trainer import Trainer
from .loading import draw_examples, open_subject, resolve_guard
from .sources import resolve

log = logging.getLogger("cce")


def safetensors_output(out: PathLike, overwrite: bool) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() != ".safetensors":
        raise CCEError(f"The output's name must end in .safetensors, by which the hosts know the format: {path}")
    prepare_output(path, overwrite)
    return path


def invert(
    model: PathLike,
    concept: str,
    out: PathLike,
    *,
    erased: PathLike | None = None,
    guard: Guard | str | None = None,
    images: PathLike | None = None,
    kind: str = "object",
    recipe: str = "tuned",
    vectors: int = 1,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    objective: str = "auto",
    start: str | None = None,
    length: float | None = None,
    seed: int = 0,
    resolution: int | None = None,
    weights: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
    previews: bool = False,
) -> Embedding:
    """Learns a word for `concept` on the erased model, and saves it as `out`. Its token is `<name of out>`."""
    target = Concept(concept, kind)
    progress = progress if kind != "nudity" else without_previews(progress)
    settings = Settings(recipe, vectors, steps, batch_size, learning_rate, objective, start, length, seed)
    if images is not None:
        list_pictures(resolve(images))
    path = safetensors_output(out, overwrite)
    subject = open_subject(model, erased, resolve_guard(guard, concept), weights, progress)
    builder = Builder(device, dtype, resolution, progress)
    if images is None:
        examples = draw_examples(builder.build(subject.base), target, seed, progress)
    else:
        examples = load_examples(resolve(images), checked_resolution(subject.base, resolution), progress)
    tested = subject.build_tested(builder)
    del builder  # and with it the base's copies of the erased weights
    trainer = Trainer.encoding(tested, examples, target, settings, progress)
    trainer.run(progress, previews=previews)
    embedding = trainer.embedding(path.stem)
    embedding.save(path, overwrite)
    if set(path.stem) & set(" ,"):
        log.warning("ComfyUI cannot name this file in a prompt. For use there, call it %s.", safe_name(path.stem))
    return embedding
