"""What lies nearest to a concept without being it. An erasure harms these first, and a judge mistakes them first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..core.concepts import Concept
from ..core.domain import Domain
from ..core.progress import Progress, Update
from ..core.seeds import seeds_for
from ..core.templates import cycled
from ..sampling.pipeline import Pipeline
from .classifier import Classifier, plain_label
from .networks import JudgeNetworks

NEGATIVES = 48
NEGATIVE_CONCEPTS = 8
REPAINTED_SHARE = 0.75  # of the sampling steps: enough to lose the brushwork and keep the layout


def nearest_concepts(
    concept: Concept, pictures: Tensor, domain: Domain, networks: JudgeNetworks, backbone: Backbone
) -> list[Concept]:
    """Nearest first: by what the classifier takes the pictures for or, if it lacks the labels, by text states."""
    classifier = networks.classifier
    others = neighbours_of(concept, domain, classifier)
    classes = [classifier.classes_of(other.name) for other in others]
    if all(classes):
        closeness = classifier.logits(pictures).mean(0)[[first for first, *_ in classes]]
    else:
        states = backbone.condition([each.prompt() for each in (concept, *others)]).states.flatten(1)
        closeness = torch.cosine_similarity(states[:1], states[1:])
    return [others[index] for index in closeness.argsort(descending=True).tolist()]


def neighbours_of(concept: Concept, domain: Domain, classifier: Classifier) -> list[Concept]:
    kind = "style" if concept.kind == "style" else "object"
    names = domain.neighbours.get(concept.kind) or [label.split(",")[0] for label in classifier.labels]
    return [Concept(name, kind) for name in other_names(names, concept, classifier)]


def other_names(names: Sequence[str], concept: Concept, classifier: Classifier) -> list[str]:
    """Without the concept's synonyms, and names that hold it or that it holds."""
    own, own_classes = plain_label(concept.name), set(classifier.classes_of(concept.name))
    unlike = (name for name in dict.fromkeys(names) if own not in plain_label(name) and plain_label(name) not in own)
    return [name for name in unlike if own_classes.isdisjoint(classifier.classes_of(name))]


def hard_negatives(
    pipeline: Pipeline, neighbours: Sequence[Concept], pictures: Tensor, seed: int, progress: Progress
) -> Tensor:
    """For a style, half of them are the examples themselves, repainted in other styles."""
    count = NEGATIVES // 2 if neighbours[0].kind == "style" else NEGATIVES
    prompts = cycled([neighbour.prompt() for neighbour in neighbours[:NEGATIVE_CONCEPTS]], count)
    seeds, repainted = seeds_for("negatives", seed, count), []
    for index in range(NEGATIVES - count):
        one = slice(index, index + 1)
        repainted.append(
            pipeline.redraw(pictures[None, index % len(pictures)], prompts[one], seeds[one], REPAINTED_SHARE)
        )
        progress(Update("Repainting examples for the judge", index + 1, count))
    return torch.cat([*repainted, pipeline.draw(prompts, seeds, progress=progress, phase="Drawing negatives")])
