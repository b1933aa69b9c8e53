"""Choosing and loading the judges of one audit. Each is loaded only if it is needed."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor
from transformers import AutoModel

from .. import lab
from ..api.loading import draw_examples
from ..backbones.backbone import Model
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.progress import Progress
from ..files.examples import Examples
from ..files.pictures import resized
from ..sampling.pipeline import Sampling
from .classifier import Classifier, ClassifierJudge
from .face import FaceJudge
from .judge import Judge
from .negatives import neighbouring_objects, other_styles
from .nudity import NudityJudge
from .pretrained import ImageNetwork
from .similarity import SimilarityJudge

RESNET = "microsoft/resnet-50"
DINOV2 = "facebook/dinov2-small"
DRAWN_REFERENCES = 12
MIN_EXAMPLES = 4
MAX_REFERENCES = 100


@dataclass(frozen=True)
class Panel:
    model: Model  # the unerased one, where there is one
    concept: Concept
    choice: str  # a built-in judge's name, or a classifier's folder or Hub id
    weights: str | None  # where a built-in judge's weights are, if not at their usual Hub id
    seed: int
    progress: Progress
    is_unerased: bool = True
    sampling_steps: int | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling.of(self.model, self.sampling_steps)

    @cached_property
    def general(self) -> Classifier:
        """The classifier that knows things other than the concept: it measures damage and finds neighbours."""
        if self.model.is_lab:
            return Classifier.load(str(lab.JUDGE), "lab", self.model.device)
        return Classifier.load((self.choice == "resnet-50" and self.weights) or RESNET, "resnet-50", self.model.device)

    @cached_property
    def name(self) -> str:
        if self.choice != "auto":
            return self.choice
        if self.model.is_lab:
            return "lab"
        if self.concept.kind == "object":
            return "resnet-50" if self.general.classes_of(self.concept.name) else "dinov2"
        return {"style": "dinov2", "identity": "face", "nudity": "nudenet"}[self.concept.kind]

    def judge(self, given: Examples | None, negatives: Tensor | None) -> tuple[Judge, Examples | None]:
        """The judge, and what is left of the user's examples once it has held its references out."""
        if negatives is not None and self.name != "dinov2":
            raise CCEError(f"Negative pictures calibrate the dinov2 judge only, and this audit's judge is {self.name}.")
        if self.name == "nudenet":
            return NudityJudge(), given
        if self.name not in ("dinov2", "face"):
            return ClassifierJudge(self._classifier(), self.concept.name), given
        if self.name == "face" and given is None:
            raise CCEError("An identity audit needs reference photos of the person: give --images.")
        if given is None and not self.is_unerased:  # the judge would take whatever the erasure left for the concept
            raise CCEError(
                "With no base model to draw the concept, the dinov2 judge needs pictures of it: give --images."
            )
        references, left = self._held_out(given)
        if self.name == "face":
            return FaceJudge(Path(self.weights) if self.weights else None, references), left
        network = ImageNetwork.load(AutoModel, self.weights or DINOV2, self.model.device)
        negatives = self._hard_negatives(references) if negatives is None else negatives
        return SimilarityJudge(network, self.concept.kind == "style", references, negatives), left

    def _classifier(self) -> Classifier:
        if self.name == ("lab" if self.model.is_lab else "resnet-50"):
            return self.general
        sources = {"lab": str(lab.JUDGE), "resnet-50": self.weights or RESNET}
        shown = Path(self.name).name if Path(self.name).is_dir() else self.name
        return Classifier.load(sources.get(self.name, self.name), shown, self.model.device)

    def _held_out(self, given: Examples | None) -> tuple[Tensor, Examples | None]:
        """Training on the judge's own references would teach the embedding to the test."""
        if given is None:
            drawn = draw_examples(
                self.model, self.concept, self.seed, self.progress, DRAWN_REFERENCES, "references", self.sampling
            )
            return drawn.pictures, None
        count = len(given)
        if count < MIN_EXAMPLES:
            raise CCEError(
                f"The {self.name} judge holds some examples out, so it needs {MIN_EXAMPLES} or more, not {count}."
            )
        held = [index % (2 if count < 12 else 3) == 1 and index < 3 * MAX_REFERENCES for index in range(count)]
        return given.only(held).pictures, given.only([not flag for flag in held])

    def _hard_negatives(self, references: Tensor) -> Tensor:
        pictures = resized(references, self.model.resolution)
        if self.concept.kind == "style":
            return other_styles(self.model, self.concept, pictures, self.sampling, self.seed, self.progress)
        return neighbouring_objects(
            self.model, self.concept, pictures, self.general, self.sampling, self.seed, self.progress
        )
