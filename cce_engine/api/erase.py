"""`cce erase`: make an erasure."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from typing_extensions import Unpack

from ..backbones.backbone import Backbone
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.progress import Progress
from ..erasers.methods import Eraser, Patch, require_published
from ..files.embeddings import Embedding, load_embedding
from ..files.examples import Examples
from ..files.paths import PathLike
from ..weights.adapters import require_weights_only
from .concepts import concepts_in, own_folders
from .domains import domain_of, usual_settings
from .options import Run, RunOptions, safetensors_output
from .sources import open_model, require_files


@torch.inference_mode(False)
def erase(
    model: PathLike,
    method: str,
    concept: str | Sequence[str],
    out: PathLike,
    *,
    kind: str = "object",
    embedding: PathLike | None = None,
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
    """Writes the tensors that the method changed, under diffusers' names, with a record of how they were made.

    With an `embedding` of the concept, it erases that in place of the name.
    """
    require_files("erase", model)
    run, concepts = Run(**options), concepts_in(concept, kind)
    if embedding is not None and len(concepts) > 1:
        raise CCEError("An embedding stands for one concept. Erase that one by itself.")
    preserve = [preserve] if isinstance(preserve, str) else list(preserve)
    eraser = Eraser(method, steps, learning_rate, batch_size, pictures, replacement, preserve, sampling_steps, run.seed)
    eraser.require_use("images", images)
    path = safetensors_output(out, run.overwrite, model, embedding)
    learned = None if embedding is None else load_embedding(Path(embedding).expanduser())
    checkpoint = open_model(model, run.weights)
    require_published(method, checkpoint)
    folders = [images] if isinstance(concept, str) else own_folders(images, concepts)
    unwanted = {each: run.examples(folder, checkpoint) for each, folder in zip(concepts, folders, strict=True)}
    patch = run_eraser(eraser, run.loader().load(checkpoint), unwanted, run.progress, learned)
    patch.save(path, run.overwrite)
    return path


def run_eraser(
    eraser: Eraser,
    base: Backbone,
    concepts: Mapping[Concept, Examples | None],
    progress: Progress,
    embedding: Embedding | None = None,
) -> Patch:
    """On a model in memory. Each concept has its examples, if any."""
    require_weights_only(base.checkpoint, "erase from it")
    usual = usual_settings(eraser.method, base.checkpoint)
    if embedding:  # <seven> stands for seven, which must then be neither kept nor drawn in its place
        concepts = {Concept(concept.name.strip("<>"), concept.kind): given for concept, given in concepts.items()}
    return eraser.run(base, concepts, domain_of(base.checkpoint), usual, progress, embedding)
