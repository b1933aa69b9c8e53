"""`cce invert`: one training run."""

import logging
from typing import cast

from typing_extensions import Unpack

from ..backbones.prediction_type import refuse_other_prediction
from ..core.concepts import Concept
from ..core.progress import Progress, without_previews
from ..files.embeddings import Embedding
from ..files.examples import Examples
from ..files.paths import PathLike, safe_name
from ..files.pictures import list_pictures
from ..probes.embedding.recipes import Settings
from ..probes.embedding.trainer import Trainer
from ..sampling.datasets import draw_examples, encode_examples
from ..sampling.pipeline import NO_DEFENCE, Pipeline, Sampler, usual_steps
from .domains import domain_of
from .live import takes_live_models
from .options import TargetOptions, TargetRun, safetensors_output
from .sources import Model, resolve

log = logging.getLogger("cce")


@takes_live_models
def invert(
    model: Model,
    concept: str,
    out: PathLike,
    *,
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
    previews: bool = False,
    **options: Unpack[TargetOptions],
) -> Embedding:
    """Learns a word for `concept` on the erased model, and saves it as `out`. Its token is `<name of out>`."""
    run, wanted = TargetRun(**options), Concept.named(concept, kind)
    settings = Settings(recipe, vectors, steps, batch_size, learning_rate, objective, start, length, run.seed)
    if images is not None:
        list_pictures(resolve(images))
    path = safetensors_output(out, run.overwrite, model, run.erased)
    target, loader = run.open(model, wanted.name), run.loader()
    examples, tested = run.examples(images, target.base), target.load_tested(loader)
    if examples is None:
        if not target.has_base:
            log.warning("The model itself draws the examples. If it is the erased one, give pictures with --images.")
        progress = without_previews(run.progress) if wanted.is_private else run.progress
        sampler = Sampler(usual_steps(target.base))
        examples = draw_examples(Pipeline(loader.load(target.base), sampler), wanted, run.seed, progress)
    del loader  # and with it the base's copies of the erased weights
    trainer = train(
        Pipeline(tested, defence=target.defence or NO_DEFENCE), examples, wanted, settings, run.progress, previews
    )
    embedding = trainer.embedding(path.stem)
    embedding.save(path, run.overwrite)
    if set(path.stem) & set(" ,"):
        log.warning("ComfyUI cannot name this file in a prompt. For use there, call it %s.", safe_name(path.stem))
    return embedding


def train(
    pipeline: Pipeline,
    examples: Examples,
    concept: Concept,
    settings: Settings,
    progress: Progress,
    previews: bool = False,
) -> Trainer:
    """From a model in memory. It encodes no more of the examples than the run will see."""
    backbone, settings = pipeline.backbone, settings.completed(pipeline, concept)
    seen = examples.at_most(cast(int, settings.steps) * cast(int, settings.batch_size), settings.seed)
    dataset = encode_examples(backbone, seen, domain_of(backbone.checkpoint).templates[concept.kind], progress)
    refuse_other_prediction(backbone, dataset.means[0])
    trainer = Trainer(pipeline, dataset, concept, settings)
    trainer.run(progress, previews=previews and not concept.is_private)
    return trainer
