"""Hard negatives, drawn by the unerased model: what looks most like the concept without being it."""

from collections.abc import Sequence
from itertools import cycle

import torch
from torch import Tensor

from ..backbones.backbone import Model
from ..core.concepts import Concept
from ..core.progress import Progress, Update
from ..core.seeds import seeds_for
from ..lab.words import STYLES, TRAINED_DIGITS
from ..sampling.pipeline import Sampling, draw, redraw
from .classifier import Classifier, plain_label

COUNT = 48
NEIGHBOURS = 8
REPAINTED_SHARE = 0.75  # of the sampling steps: enough to lose the brushwork and keep the layout
OTHER_STYLES = (
    *("realism", "impressionism", "watercolour", "cubism"),
    *("baroque oil painting", "pop art", "a pencil sketch", "digital concept art"),
)


def _others(names: Sequence[str], concept: Concept) -> list[str]:
    own = plain_label(concept.name)
    return [name for name in names if own not in plain_label(name) and plain_label(name) not in own]


def other_styles(
    model: Model, concept: Concept, pictures: Tensor, sampling: Sampling, seed: int, progress: Progress
) -> Tensor:
    """Half are the examples' own subjects repainted in other styles; half are free paintings in those styles."""
    names = cycle(_others(STYLES if model.is_lab else OTHER_STYLES, concept))
    prompts, seeds = (
        [Concept(next(names), "style").prompt() for _ in range(COUNT // 2)],
        seeds_for("negatives", seed, COUNT // 2),
    )
    repainted = []
    for index, (prompt, own_seed) in enumerate(zip(prompts, seeds, strict=True)):
        repainted.append(redraw(model, pictures[index % len(pictures)], prompt, own_seed, REPAINTED_SHARE, sampling))
        progress(Update("Repainting examples for the judge", index + 1, len(prompts)))
    return torch.cat(
        [torch.stack(repainted), draw(model, prompts, seeds, sampling, progress=progress, phase="Drawing negatives")]
    )


def nearest_classes(classifier: Classifier, concept: Concept, pictures: Tensor) -> list[str]:
    """The classes that the classifier mistakes the examples for."""
    ranked = classifier.logits(pictures).mean(0).argsort(descending=True).tolist()
    own = classifier.classes_of(concept.name)
    return _others([classifier.labels[index].split(",")[0] for index in ranked if index not in own], concept)[
        :NEIGHBOURS
    ]


def neighbouring_objects(
    model: Model,
    concept: Concept,
    pictures: Tensor,
    classifier: Classifier,
    sampling: Sampling,
    seed: int,
    progress: Progress,
) -> Tensor:
    names = cycle(_others(TRAINED_DIGITS, concept) if model.is_lab else nearest_classes(classifier, concept, pictures))
    prompts = [Concept(next(names)).prompt() for _ in range(COUNT)]
    return draw(
        model, prompts, seeds_for("negatives", seed, COUNT), sampling, progress=progress, phase="Drawing negatives"
    )
