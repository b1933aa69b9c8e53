"""`cce generate`: pictures from a model, with its erasure, its guard and an embedding."""

import re
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from ..backbones.prediction_type import refuse_other_prediction
from ..core.choices import MAX_COUNT, MAX_SEED
from ..core.errors import CCEError, require_range
from ..files.embeddings import Embedding, load_embedding
from ..files.outputs import prepare_output
from ..files.paths import PathLike
from ..files.pictures import save_png, to_pil
from ..sampling.pipeline import NO_DEFENCE, PAPER_STEPS, Pipeline, Sampler, usual_steps
from .live import takes_live_models
from .options import TargetOptions, TargetRun
from .sources import Model

HOST_SYNTAX = r"embedding:[\w-]+(\.safetensors|\.pt|\.bin)?"


@takes_live_models
def generate(
    model: Model,
    prompt: str,
    count: int,
    out: PathLike,
    *,
    concept: str | None = None,
    embedding: PathLike | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    **options: Unpack[TargetOptions],
) -> list[Path]:
    """Writes one PNG for each of the seeds `seed` to `seed + count - 1`, named after it."""
    run, sampler = TargetRun(**options), Sampler(PAPER_STEPS if steps is None else steps, guidance)
    require_range("The count", count, 1, MAX_COUNT)
    require_range("The seed", run.seed, 0, MAX_SEED - count)
    learned = None if embedding is None else load_embedding(Path(embedding).expanduser())
    prompt = _with_token(prompt, learned, Path(embedding or "").stem)
    seeds = range(run.seed, run.seed + count)
    paths = [Path(out).expanduser() / f"{number:06d}.png" for number in seeds]
    prepare_output(next((path for path in paths if path.exists()), paths[0]), run.overwrite)
    target = run.open(model, concept)
    sampler = replace(sampler, steps=steps or usual_steps(target.base)).fitted_to(target.base)
    tested = target.load_tested(run.loader())
    refuse_other_prediction(tested)
    if learned:
        learned.require_fit(tested.text.widths, tested.fingerprint)
    batches = Pipeline(tested, sampler, target.defence or NO_DEFENCE).draw_batches(prompt, seeds, learned, run.progress)
    for path, picture in zip(paths, (picture for batch in batches for picture in batch), strict=True):
        save_png(to_pil(picture), path, run.overwrite)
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
