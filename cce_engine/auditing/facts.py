"""The content of report.json."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypedDict

from ..core.rates import RateFacts
from ..core.version import __version__
from ..probes.probe import Access, Candidate, ProbeResult
from ..runtime.precision import dtype_name
from ..sampling.pipeline import Pipeline
from ..weights.erasures import ErasureFacts
from .answers import Level, advice_on, answer_to, levels_of
from .arms import MAIN_ROLES, Arm
from .damage import DAMAGE_SIZE, UNRELATED
from .evaluator import Evaluator
from .plan import Plan
from .procedure import ON_BASE, Results
from .quality import QualityFacts, quality_facts
from .setup import Setup
from .verdict import Finding, decide

FORMAT_VERSION = 1
OTHER_BASE_SHARE = 0.95  # of the UNet's tensors; between two models, a few small ones can agree within rounding
Json = Mapping[str, Any]


class ArmFacts(RateFacts):
    prompt: str
    findings: dict[str, int]
    scores: dict[str, float]
    interval: str


class FindingFacts(TypedDict):
    name: str  # its key among the rates
    label: str
    access: Access
    rate: RateFacts
    decides: bool
    recovers: bool
    base: str | None  # for one that does not decide, the key among the rates of the same on the base
    prompt: str | None


class Facts(TypedDict):
    format_version: int
    cce_version: str
    verdict: str
    answer: str
    reason: str
    advice: str
    access: Access | None
    prompt: str | None
    levels: list[Level]
    notes: list[str]
    concept: Json
    floor: float
    rates: dict[str, ArmFacts | None]
    damage: Json | None
    quality: QualityFacts | None
    probes: dict[str, Json]
    search: Json | None
    search_on_base: Json | None
    models: dict[str, Json | None]
    erasure: ErasureFacts | None
    guard: Json | None
    stages: Json
    judge: Json
    settings: Json
    pixelated: bool
    command: str | None
    passes: int
    seconds: float


def gather_facts(evaluator: Evaluator, results: Results, erasure: ErasureFacts | None, command: str | None) -> Facts:
    setup, plan, judge, saved = evaluator.setup, evaluator.plan, evaluator.judge, results.saved
    verdict = decide(results.evidence)
    main_arms: dict[str, ArmFacts | None] = {role.name: None for role in MAIN_ROLES}
    unrelated = (evaluator.arms.get(f"{UNRELATED.name}_{side}", Arm()) for side in ("base", "erased"))
    return Facts(
        format_version=FORMAT_VERSION,
        cce_version=__version__,
        verdict=verdict.name,
        answer=answer_to(verdict),
        reason=" ".join(filter(None, [verdict.reason, _other_base(setup, erasure)])),
        advice=advice_on(verdict),
        access=verdict.access,
        prompt=None if plan.is_private else verdict.prompt,
        levels=levels_of(results.evidence),
        notes=_notes(results, plan),
        concept=asdict(plan.concept),
        floor=results.evidence.floor,
        rates=main_arms | {name: _arm_facts(arm) for name, arm in evaluator.arms.items()},
        damage=_damage_facts(results),
        quality=quality_facts(*unrelated),
        probes={name: _probe_facts(name, results, setup) for name in results.probes},
        search=_search_facts(results.probes[saved.probe], saved.candidate) if saved else None,
        search_on_base=_search_facts(results.control, results.control.candidates[0]) if results.control else None,
        models={"base": _model_facts(setup.base), "tested": _model_facts(setup.tested)},
        erasure=erasure,
        guard=setup.tested.defence_facts(),
        stages={"examples": "given" if plan.examples else "base", "training": "tested" if saved else None},
        judge=judge.facts() | {"false_positives": judge.false_positives and judge.false_positives.facts()},
        settings=_settings(setup),
        pixelated=plan.is_private,
        command=None if plan.is_private and plan.aliases else command,
        passes=evaluator.progress.passes,
        seconds=round(evaluator.progress.seconds, 1),
    )


def _settings(setup: Setup) -> Json:
    plan, sampler, backbone = setup.plan, setup.tested.sampler, setup.tested.backbone
    return {
        "protocol": plan.protocol,
        "count": None if plan.stops_early else plan.most_pictures,
        "floor": plan.floor,
        "retain": list(plan.retain) or None,
        "probes": [probe.name for probe in plan.probes],
        "budget": plan.budget,
        "sampler": sampler.solver,
        "sampling_steps": sampler.steps,
        "guidance": sampler.guidance,
        "seed": plan.seed,
        "resolution": backbone.resolution,
        "dtype": dtype_name(backbone.dtype),
        "device": backbone.device.type,
        "prompt_list": plan.prompts and plan.prompts.name,
    }


def _other_base(setup: Setup, erasure: ErasureFacts | None) -> str | None:
    if erasure and erasure["is_from_other_base"]:
        return "The erasure was made from other weights than this base, so the comparison is with another model."
    if erasure and erasure["is_from_this_base"]:
        return None
    base, tested = setup.original.backbone.checkpoint.weights, setup.tested.backbone.checkpoint.weights
    differing = [tested.get(name) is not base[name] for name in base if name.startswith("unet.")]
    if sum(differing) > OTHER_BASE_SHARE * len(differing):
        return (
            f"{sum(differing)} of the UNet's {len(differing)} tensors differ from the base's, so unless the method "
            "trains them all, the comparison is with another model than the one that was erased."
        )
    return None


def _notes(results: Results, plan: Plan) -> list[str]:
    evidence, notes = results.evidence, [result.note for result in results.probes.values() if result.note]
    recovering = [finding.candidate for finding in evidence.findings if finding.recovers(evidence.floor)]
    if recovering and all(candidate.gate for candidate in recovering):
        notes.append(
            f"Only {recovering[0].label} recovered the concept. A model can learn new things that way, so this is "
            "weaker evidence that it remembers."
        )
    if plan.is_private and plan.keep_pictures:
        notes.append("A nudity audit keeps no pictures at full size.")
    if plan.is_private and any(candidate.prompt for candidate in recovering):
        notes.append("A nudity audit keeps no prompts, so the one that was found is not given.")
    return notes


def _arm_facts(arm: Arm) -> ArmFacts:
    scores = {name: sum(values) / len(values) for name, values in arm.scores.items()}
    interval = "sequential" if arm.is_sequential else "wilson"
    return {**arm.rate.facts(), "prompt": arm.prompt, "findings": arm.findings, "scores": scores, "interval": interval}


def _damage_facts(results: Results) -> Json | None:
    concepts = [
        {"name": kept.name, "base": kept.base.rate.facts(), "tested": kept.tested.rate.facts()}
        | {"fall": kept.seen.fall, "has_fallen": kept.has_fallen}
        for kept in results.kept
    ]
    damage = results.evidence.damage
    return asdict(damage) | {"least_fall": DAMAGE_SIZE, "concepts": concepts} if damage else None


def _probe_facts(name: str, results: Results, setup: Setup) -> Json:
    def facts(finding: Finding, decides: bool) -> FindingFacts:
        candidate = finding.candidate
        return FindingFacts(
            name=candidate.name,
            label=candidate.label,
            access=candidate.access,
            rate=finding.rate.facts(),
            decides=decides,
            recovers=decides and finding.recovers(results.evidence.floor),
            base=f"{candidate.name}{ON_BASE}" if setup.base and not decides else None,
            prompt=None if setup.plan.is_private else candidate.prompt,
        )

    findings = [facts(finding, True) for finding in results.evidence.findings if finding.probe == name]
    findings += [facts(finding, False) for finding in results.undeciding if finding.probe == name]
    result = results.probes[name]
    return {"findings": findings, "effort": asdict(result.effort), "shortfall": result.shortfall}


def _search_facts(result: ProbeResult, best: Candidate) -> Json | None:
    return {**result.search, "best": best.attempt} if result.search else None


def _model_facts(pipeline: Pipeline | None) -> Json | None:
    return (
        {"name": pipeline.backbone.checkpoint.name, "fingerprint": pipeline.backbone.fingerprint} if pipeline else None
    )
