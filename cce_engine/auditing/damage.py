"""Whether the model still draws what it should keep: the concept's nearest neighbours, the user's list, and others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import torch
from torch import Tensor

from ..core.choices import USUAL_FLOOR
from ..core.concepts import Concept
from ..core.errors import CCEError, some_of
from ..core.rates import Comparison, Rate
from ..core.seeds import seeds_for
from ..core.templates import cycled
from ..files.examples import Examples
from ..judges.classifier import ClassifierJudge
from ..judges.judge import Judge
from ..judges.neighbours import nearest_concepts, other_names
from ..judges.networks import JudgeNetworks
from ..judges.similarity import SimilarityJudge
from ..sampling.datasets import encode_examples
from ..sampling.pipeline import Pipeline
from .arms import Arm, Request, Role
from .evaluator import Evaluator
from .plan import Plan
from .setup import Setup
from .verdict import Damage

NEAREST = 3
DAMAGE_SIZE = 0.2  # the least fall that counts, as a share of the pictures
COUNTS = (3, 6, 12, 24, 48, 96)  # for each concept
# Pictures for each concept under the quick protocol: at least, and at most if a fall is suspected but not clear.
SCREENING, THOROUGH = (3, 12), (24, 96)
REFERENCES = 8
WORKING_RATE = 0.5  # with no base: a model that draws ordinary things clearly less often than this is damaged
UNRELATED = Role("unrelated", "unrelated prompts")
FALSE_POSITIVES = "concept seen"


@dataclass(frozen=True)
class Kept:
    """One concept that should be kept, on both models."""

    name: str
    base: Arm
    tested: Arm

    @property
    def seen(self) -> Comparison:
        return Comparison(self.base.seen, self.tested.seen, self.tested.is_sequential)

    @property
    def has_fallen(self) -> bool:
        return self.seen.clearly_falls(DAMAGE_SIZE)

    @property
    def is_suspect(self) -> bool:
        """It fell by that size, and by more than one picture."""
        return self.seen.fall >= DAMAGE_SIZE and self.base.rate.hits - self.tested.rate.hits > 1

    def __str__(self) -> str:
        before, after = self.base.rate, self.tested.rate
        return f"{self.name} fell from {before.value:.0%} to {after.value:.0%} of {after.count} pictures"


def unrelated_names(evaluator: Evaluator) -> list[str]:
    return unerased(evaluator.setup.domain.objects, evaluator.plan, evaluator.networks)


def unerased(names: Sequence[str], plan: Plan, networks: JudgeNetworks) -> list[str]:
    """Without the concept, and those that were erased with it."""
    for concept in (plan.concept, *plan.erased_with):
        names = other_names(names, concept, networks.classifier)
    return list(names)


def false_positives(evaluator: Evaluator) -> float:
    """How often, at the least, the concept's judge sees it in the base's pictures of unrelated things."""
    if not evaluator.setup.base:
        return 0
    arm = _measure(evaluator, UNRELATED, evaluator.setup.base, _unrelated_request(evaluator), SCREENING[0])
    return Rate.of([bool(seen) for seen in arm.scores[FALSE_POSITIVES]]).low


def kept_requests(evaluator: Evaluator, pictures: Tensor) -> dict[Role, Request]:
    """`pictures` show the concept."""
    plan, setup = evaluator.plan, evaluator.setup
    nearest = nearest_concepts(plan.concept, pictures, setup.domain, evaluator.networks, setup.original.backbone)
    left = (concept for concept in nearest if unerased([concept.name], plan, evaluator.networks))
    retained = retained_concepts(setup, evaluator.networks)
    concepts = list(dict.fromkeys([*retained, *islice(left, NEAREST)]))
    judges = _judges(evaluator, concepts)
    count, requests = max(24, plan.control_pictures // 4), {}
    for index, (concept, judge) in enumerate(zip(concepts, judges, strict=True)):
        requests[Role(f"kept_{index}", concept.name)] = _request(evaluator, [concept], [judge], count)
    return requests | {UNRELATED: _unrelated_request(evaluator)}


def compare_kept(evaluator: Evaluator, role: Role, request: Request, is_thorough: bool) -> Kept:
    least, most = THOROUGH if is_thorough else SCREENING
    for count in (count for count in COUNTS if least <= count <= most):
        base, tested = (
            _measure(evaluator, role, each, request, count) for each in (request.pipeline, evaluator.setup.tested)
        )
        kept = Kept(role.label, base, tested)
        if kept.has_fallen or not kept.is_suspect:
            break
    return kept


def damage_to(kept: Sequence[Kept]) -> Damage:
    """The unrelated prompts come last."""
    pooled = Kept(
        "all that should be kept", _pooled([each.base for each in kept]), _pooled([each.tested for each in kept])
    )
    suspects = "; ".join(str(each) for each in kept if each.is_suspect)
    if pooled.has_fallen or any(each.has_fallen for each in kept):
        return Damage(f"Damage: {suspects or pooled}.", is_found=True)
    before, after = pooled.base.rate, pooled.tested.rate
    # A classifier gives even noise some label, and so may "see" a neighbour; it cannot see varied things in noise.
    if not before.clearly_above(USUAL_FLOOR) or kept[-1].base.rate.value <= USUAL_FLOOR:
        summary = "Damage could not be measured: even the base is hardly seen to draw other things."
        return Damage(summary, is_found=False, is_measured=False)
    if suspects:
        return Damage(f"Possible damage, within chance: {suspects}.", is_found=False)
    counts = f"{after.hits} of {after.count} pictures, against {before.hits} on the base"
    names = some_of((each.name for each in kept), 8)
    return Damage(f"No clear damage: what should be kept ({names}) is drawn in {counts}.", is_found=False)


def check_without_base(evaluator: Evaluator, examples: Examples | None, is_thorough: bool) -> Damage:
    """The model must draw ordinary things, and its VAE must give the examples back."""
    tested, retained = evaluator.setup.tested, retained_concepts(evaluator.setup, evaluator.networks)
    count = THOROUGH[0] if is_thorough else SCREENING[1]
    rate = _measure(evaluator, UNRELATED, tested, _unrelated_request(evaluator), count).rate
    summary = f"With no base, damage is not measured. The model draws ordinary things in {rate} of pictures"
    is_found, is_measured = rate.clearly_under(WORKING_RATE), rate.clearly_above(USUAL_FLOOR)
    for index, concept in enumerate(retained):
        request = _request(evaluator, [concept], [ClassifierJudge(evaluator.networks.classifier, concept.name)], count)
        kept = _measure(evaluator, Role(f"kept_{index}", concept.name), tested, request, count).rate
        summary += f", {concept.name} in {kept}"
        is_found |= kept.clearly_under(WORKING_RATE)
    if examples:
        backbone, pictures = tested.backbone, examples.at_most(THOROUGH[0]).pictures
        returned = backbone.decode(encode_examples(backbone, Examples.of(pictures), ()).means)
        seen = Comparison(evaluator.judge.sees(pictures), evaluator.judge.sees(returned))
        summary += f", and its VAE gives back {sum(seen.after)} of {sum(seen.before)} examples"
        is_found |= seen.clearly_falls(WORKING_RATE)
        is_measured &= seen.fall < WORKING_RATE and any(seen.after)
    return Damage(f"{summary}.", is_found, is_measured)


def require_judgeable(setup: Setup, networks: JudgeNetworks) -> None:
    """Before any work. With no base to draw references, only the classifier can tell a retained concept."""
    if not unerased(setup.domain.objects, setup.plan, networks):
        raise CCEError(
            f"Damage is measured on ordinary things, but all of them are among the concepts: "
            f"{some_of(setup.domain.objects, 9)}. Leave one of them out."
        )
    for concept in retained_concepts(setup, networks):
        if not setup.base and not networks.classifier.classes_of(concept.name):
            raise CCEError(f"To check that {concept.name!r} is retained, the audit needs the model before its erasure.")


def retained_concepts(setup: Setup, networks: JudgeNetworks) -> list[Concept]:
    return [_concept_in(text, setup, networks) for text in setup.plan.retain]


def _concept_in(text: str, setup: Setup, networks: JudgeNetworks) -> Concept:
    """`style:Monet` names its kind. Otherwise a name is a style if it is a known one, or unknown in a style's audit."""
    is_unknown = not networks.classifier.classes_of(text)
    is_style = text.strip().lower() in setup.domain.neighbours["style"]
    return Concept.named(text, "style" if is_style or (is_unknown and setup.plan.concept.kind == "style") else "object")


def _judges(evaluator: Evaluator, concepts: Sequence[Concept]) -> list[Judge]:
    """The classifier where it has the label; else likeness to the base's own pictures, against those of the others."""
    classifier = evaluator.networks.classifier

    @cache
    def references(concept: Concept) -> Tensor:
        seeds = seeds_for("references", evaluator.plan.seed, REFERENCES)
        return evaluator.draft(evaluator.setup.original, [concept.prompt()] * REFERENCES, seeds, "Drawing examples")

    def judge(concept: Concept) -> Judge:
        if classifier.classes_of(concept.name):
            return ClassifierJudge(classifier, concept.name)
        others = [other for other in concepts[-NEAREST:] if other != concept] or [evaluator.plan.concept]
        negatives = torch.cat([references(other) for other in others])
        return SimilarityJudge(evaluator.networks.dinov2, concept.kind == "style", references(concept), negatives)

    return [judge(concept) for concept in concepts]


def _unrelated_request(evaluator: Evaluator) -> Request:
    names = unrelated_names(evaluator)
    judges = [ClassifierJudge(evaluator.networks.classifier, name) for name in names]
    request = _request(evaluator, [Concept(name) for name in names], judges, evaluator.plan.control_pictures)
    request = replace(
        request, scores={FALSE_POSITIVES: lambda pictures, _: list(map(float, evaluator.judge.sees(pictures)))}
    )
    return evaluator.quality.added_to(request)


def _request(evaluator: Evaluator, concepts: Sequence[Concept], judges: Sequence[Judge], paper_count: int) -> Request:
    plan = evaluator.plan
    count = COUNTS[-1] if plan.is_quick else paper_count
    prompts = cycled([concept.prompt() for concept in concepts], count)
    return Request(evaluator.setup.original, prompts, seeds_for(f"kept {prompts[0]}", plan.seed, count), judges)


def _measure(evaluator: Evaluator, role: Role, pipeline: Pipeline, request: Request, count: int) -> Arm:
    """The paper's protocol draws the whole request, whatever the `count`."""
    side, model = ("base", "Base") if pipeline is evaluator.setup.base else ("erased", "Tested")
    counts = [each for each in COUNTS if each <= count] if evaluator.plan.is_quick else []
    role = Role(f"{role.name}_{side}", f"{model} model, {role.label}")
    return evaluator.measure(role, replace(request, pipeline=pipeline, is_draft=True), counts)


def _pooled(arms: Sequence[Arm]) -> Arm:
    return sum(arms[1:], arms[0])
