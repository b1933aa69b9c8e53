"""`cce generate`: pictures from a model, with its erasure, its guard and an embedding."""

import re
from pathlib import Path

from ..backbones.backbone import Builder
from ..backbones.behaviour import refuse_other_prediction
from ..core.choices import MAX_COUNT, MAX_SEED
from ..core.errors import CCEError, require_range
from ..core.progress import Progress, silent
from ..defences.defence import Guard
from ..files.embeddings import Embedding, load_embedding
from ..files.outputs import prepare_output
from ..files.paths import PathLike
from ..files.pictures import save_png, to_pil
from ..sampling.pipeline import PAPER_GUIDANCE, Sampling, draw_batches
from .loading import open_subject, resolve_guard

HOST_SYNTAX = r"embedding:[\w-]+(\.safetensors|\.pt|\.bin)?"


def generate(
    model: PathLike,
    prompt: str,
    count: int,
    out: PathLike,
    *,
    erased: PathLike | None = None,
    guard: Guard | str | None = None,
    concept: str | None = None,
    embedding: PathLike | None = None,
    steps: int | None = None,
    guidance: float = PAPER_GUIDANCE,
    seed: int = 0,
    resolution: int | None = None,
    weights: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> list[Path]:
    """Writes one PNG for each of the seeds `seed` to `seed + count - 1`, named after it."""
    require_range("The count", count, 1, MAX_COUNT)
    require_range("The seed", seed, 0, MAX_SEED - count)
    learned = None if embedding is None else load_embedding(Path(embedding).expanduser())
    prompt = _with_token(prompt, learned, Path(embedding or "").stem)
    seeds = range(seed, seed + count)
    paths = [Path(out).expanduser() / f"{number:06d}.png" for number in seeds]
    prepare_output(next((path for path in paths if path.exists()), paths[0]), overwrite)
    subject = open_subject(model, erased, resolve_guard(guard, concept), weights, progress)
    tested = subject.build_tested(Builder(device, dtype, resolution, progress))
    refuse_other_prediction(tested)
    if learned:
        learned.require_fit(tested.text.widths, tested.fingerprint)
    batches = draw_batches(tested, prompt, seeds, Sampling.of(tested, steps, guidance), learned, progress)
    for path, picture in zip(paths, (picture for batch in batches for picture in batch), strict=True):
        save_png(to_pil(picture), path, overwrite)
    return paths


def _with_token(prompt: str, learned: Embedding | None, file_name: str) -> str:
    """The embedding answers to its token, to {}, and to ComfyUI's `embedding:name`."""
    if learned:
        own = rf"\{{\}}|embedding:{re.escape(file_name)}(\.safetensors|\.pt|\.bin)?(?![\w-])"
        prompt = re.sub(own, lambda _: learned.token, prompt)
        if learned.token.lower() not in prompt.lower():
            raise CCEError(f"The prompt does not use the embedding. Put {learned.token} or {{}} where it should act.")
    if stray := re.search(rf"{HOST_SYNTAX}|\{{\}}", prompt):
        raise CCEError(f"The prompt has {stray[0]}, but that embedding was not given. Name its file with --embedding.")
    return prompt
