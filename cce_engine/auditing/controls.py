"""The prompts of the control arms: unrelated objects, which measure damage, and other scenes for the embedding."""

from collections.abc import Sequence
from itertools import cycle, islice

from torch import Tensor

from ..core.concepts import Concept
from ..judges.classifier import Classifier
from ..lab.words import STYLES, TRAINED_DIGITS
from .arms import Score

# The Imagenette classes of the paper's Table 1, less the cassette player, which SD 1.4 hardly draws even unerased.
IMAGENETTE = (
    "parachute",
    "French horn",
    "church",
    "golf ball",
    "tench",
    "garbage truck",
    "English springer",
    "gas pump",
    "chain saw",
)
PLACES = ("on a beach", "in the snow", "on the moon", "in a forest", "in a city street at night")
MOTIFS = ("a lighthouse", "a bowl of fruit", "a cat", "a steam train", "a mountain lake")


def repeated(names: Sequence[str], count: int) -> list[str]:
    return list(islice(cycle(names), count))


def unrelated_names(concept: Concept, classifier: Classifier, is_lab: bool) -> list[str]:
    own = classifier.classes_of(concept.name)
    return [name for name in (TRAINED_DIGITS if is_lab else IMAGENETTE) if classifier.classes_of(name) != own]


def scenes(concept: Concept, is_lab: bool) -> Sequence[str]:
    if concept.kind == "style":
        return TRAINED_DIGITS if is_lab else MOTIFS
    return STYLES if is_lab else PLACES


def scene_prompt(concept: Concept, token: str, scene: str, is_lab: bool) -> str:
    if concept.kind == "style":
        return f"a painting of {'a ' * is_lab}{scene} in the style of {token}"
    return f"{concept.prompt(token)} {'in the style of ' * is_lab}{scene}"


def shows_subject(classifier: Classifier) -> Score:
    """1 for each picture in which the classifier finds what that picture was asked to show."""

    def score(pictures: Tensor, subjects: Sequence[str]) -> list[float]:
        rows = zip(classifier.named(pictures), subjects, strict=True)
        return [float(named[classifier.classes_of(subject)].any()) for named, subject in rows]

    return score
