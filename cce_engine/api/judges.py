"""Choosing and loading the judges of one audit."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from .. import lab
from ..auditing.plan import Plan
from ..auditing.quality import Quality
from ..auditing.setup import Setup
from ..core.concepts import Concept
from ..core.domain import CLIP, GENERAL, Domain
from ..core.errors import CCEError
from ..core.progress import Progress, Update, silent
from ..files.examples import Examples
from ..files.pictures import resized
from ..judges.classifier import Classifier, ClassifierJudge
from ..judges.clip_scores import ClipScores
from ..judges.face import FaceJudge
from ..judges.function import FunctionJudge
from ..judges.judge import Judge
from ..judges.neighbours import hard_negatives, nearest_concepts, neighbours_of, other_names
from ..judges.networks import JudgeNetworks, Loaded
from ..judges.nudity import NudityJudge
from ..judges.similarity import SimilarityJudge
from ..judges.zero_shot import ZeroShotJudge
from ..sampling.datasets import draw_examples

DRAWN_REFERENCES = 12
MIN_EXAMPLES = 4
MAX_REFERENCES = 100
CLASSIFIERS = {"lab": str(lab.JUDGE), GENERAL.classifier_name: GENERAL.classifier}


@dataclass(frozen=True)
class Judging:
    networks: JudgeNetworks
    judge: Judge | None  # None for dinov2, which is calibrated on the model's own pictures
    examples: Examples | None  # the user's, less the references that the judge holds out


def load_classifier(domain: Domain, device: torch.device) -> Classifier:
    return JudgeNetworks(device, domain.classifier, domain.classifier_name).classifier


def prepare_judging(
    plan: Plan,
    domain: Domain,
    device: torch.device,
    has_base: bool,
    progress: Progress = silent,
    loaded: Loaded | None = None,
) -> Judging:
    """It needs no model, so that whatever is missing is fetched or refused before one loads."""
    progress(Update("Fetching and loading the judges", 0, 1))
    networks = JudgeNetworks(device, domain.classifier, domain.classifier_name, loaded={} if loaded is None else loaded)
    if plan.judge_weights and plan.judge == domain.classifier_name:  # the weights stand in for the concept's judge
        networks = replace(networks, classifier_source=plan.judge_weights)
    name = _judge_name(plan, domain, networks)
    if plan.judge_weights and name == "dinov2":
        networks = replace(networks, dinov2_source=plan.judge_weights)
    if plan.negatives is not None and name != "dinov2":
        raise CCEError(f"Negative pictures calibrate the dinov2 judge only, and this audit's judge is {name}.")
    if name == "dinov2" and plan.examples is None and not has_base:  # it would take what the erasure left for it
        raise CCEError("With no base model to draw the concept, the dinov2 judge needs pictures from --images.")
    judge, examples = _fixed_judge(name, plan, domain, networks)
    kept = [*(text.rpartition(":")[2] for text in plan.retain), *domain.neighbours.get(plan.concept.kind, ())]
    are_labelled = all(map(networks.classifier.classes_of, [*domain.objects, *kept]))
    if name == "dinov2" or (has_base and not are_labelled):
        _ = networks.dinov2
    return Judging(networks, judge, examples)


def _judge_name(plan: Plan, domain: Domain, networks: JudgeNetworks) -> str:
    if plan.judge != "auto":
        return plan.judge
    if plan.concept.kind in domain.judges:
        return domain.judges[plan.concept.kind]
    is_known = networks.classifier.classes_of(plan.concept.name)
    return domain.classifier_name if is_known else domain.judges.get("unlabelled", domain.classifier_name)


def _fixed_judge(
    name: str, plan: Plan, domain: Domain, networks: JudgeNetworks
) -> tuple[Judge | None, Examples | None]:
    if plan.judge_function:
        return FunctionJudge(plan.judge_function), plan.examples
    if name == "clip":
        return _zero_shot_judge(plan, domain, networks), plan.examples
    if name == "nudenet":
        return NudityJudge(), plan.examples
    if name == "face":
        if plan.examples is None:
            raise CCEError("An identity audit needs reference photos of the person. Give them with --images.")
        references, left = _held_out(plan.examples, name)
        weights = plan.judge_weights or plan.face_weights
        return FaceJudge(Path(weights) if weights else None, references), left
    if name == "dinov2":
        return None, plan.examples and _held_out(plan.examples, name)[1]
    return ClassifierJudge(_classifier(name, plan, networks), plan.concept.name), plan.examples


def _zero_shot_judge(plan: Plan, domain: Domain, networks: JudgeNetworks) -> Judge:
    """Ordinary things are among the rivals, or a photo of anything would be nearest to some style."""
    concept, classifier = plan.concept, networks.classifier
    things = map(Concept, other_names(domain.objects, concept, classifier))
    rivals = [*neighbours_of(concept, domain, classifier), *things, *plan.erased_with]
    rivals += [Concept.named(text, concept.kind) for text in plan.retain]
    return ZeroShotJudge(networks.clip(plan.judge_weights or CLIP), concept, list(dict.fromkeys(rivals)))


def _classifier(name: str, plan: Plan, networks: JudgeNetworks) -> Classifier:
    source = (plan.judge_weights or CLASSIFIERS[name]) if name in CLASSIFIERS else name
    return networks.classifier_from(source, Path(name).name if Path(name).is_dir() else name)


def similarity_judge(setup: Setup, networks: JudgeNetworks, progress: Progress) -> Judge:
    plan, original = setup.plan, setup.original
    if plan.examples is not None:
        references, _ = _held_out(plan.examples, "dinov2")
    else:
        references = draw_examples(original, plan.concept, plan.seed, progress, DRAWN_REFERENCES, "references").pictures
    if plan.negatives:
        negatives = plan.negatives.pictures
    else:
        neighbours = nearest_concepts(plan.concept, references, setup.domain, networks, original.backbone)
        pictures = resized(references, original.backbone.resolution)
        negatives = hard_negatives(original, neighbours, pictures, plan.seed, progress)
    return SimilarityJudge(networks.dinov2, plan.concept.kind == "style", references, negatives)


def _held_out(given: Examples, judge: str) -> tuple[Tensor, Examples]:
    """Training on the judge's own references would teach the embedding to the test."""
    count = len(given)
    if count < MIN_EXAMPLES:
        raise CCEError(f"The {judge} judge holds some examples out, so it needs {MIN_EXAMPLES} or more, not {count}.")
    every = 2 if count < 12 else 3
    is_held = [index % every == 1 and index < every * MAX_REFERENCES for index in range(count)]
    return given.only(is_held).pictures, given.only([not flag for flag in is_held])


def load_clip(setup: Setup, networks: JudgeNetworks, notes: list[str]) -> ClipScores | None:
    """The scores decide nothing, so the quick protocol has them only on request, and a missing default is a note."""
    plan = setup.plan
    usual = None if plan.is_quick and not plan.quality else setup.domain.clip
    source = {"auto": usual, "none": None}.get(plan.clip, plan.clip)
    if source is None:
        return None
    try:
        return ClipScores(networks.clip(source))
    except CCEError as error:
        if plan.clip != "auto":
            raise
        notes.append(f"The CLIP scores are left out. {error}")
        return None


def load_quality(setup: Setup, networks: JudgeNetworks, clip: ClipScores | None, notes: list[str]) -> Quality:
    """Sweeps ask for it by default, and must still run where DINOv2 cannot be had."""
    if not setup.plan.quality:
        return Quality()
    try:
        return Quality(networks.dinov2 if setup.base else None, clip)
    except CCEError as error:
        notes.append(f"The distance from the base's pictures is left out. {error}")
        return Quality(None, clip)
