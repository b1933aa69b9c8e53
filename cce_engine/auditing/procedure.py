"""The steps of an audit, from two models to the evidence. Each runs only if the verdict or the report can use it."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..backbones.prediction_type import refuse_other_prediction
from ..backbones.soundness import fault_in
from ..core.choices import USUAL_FLOOR
from ..core.errors import CCEError, TrainingError
from ..core.rates import Rate
from ..files.examples import Examples
from ..judges.clip_scores import ClipScores
from ..probes.probe import Candidate, Probe, ProbeResult
from ..sampling.datasets import Dataset, encode_examples
from ..sampling.pipeline import Pipeline
from .arms import BASE, ERASED, EXAMPLES, INVERTED, Role
from .controls import clip_scores, measure_further, positive_control
from .damage import Kept, check_without_base, compare_kept, damage_to, false_positives, kept_requests
from .defended import control_through_defence, gap_in_gradient
from .evaluator import BY_NAME, Evaluator, Settled
from .examples import NEARLY_ALL, draw_recognised, judge_examples, make_task, training_set
from .verdict import SHOWN, Damage, Evidence, Finding, decide, failure, floor_for, gap_in_rates, unusable

FEW = 24  # pictures: the most that are spent on choosing between two verdicts by which the erasure failed
ON_BASE = "_on_base"  # ends the name of a candidate's arm there
LIST_HITS = 32  # the base's, from which a list's floor is known well enough


@dataclass
class Results:
    evidence: Evidence
    probes: dict[str, ProbeResult] = field(default_factory=dict)
    undeciding: list[Finding] = field(default_factory=list)
    control: ProbeResult | None = None
    kept: list[Kept] = field(default_factory=list)
    saved: Finding | None = None  # the one whose embedding is the audit's


class Procedure:
    def __init__(self, evaluator: Evaluator, given: Examples | None, clip: ClipScores | None) -> None:
        """`given` are the user's examples, less those that the judge holds out."""
        self._evaluator, self._setup, self._plan = evaluator, evaluator.setup, evaluator.plan
        self._examples, self._clip = given, clip
        self._dataset: Dataset | None = None
        self._scale = 1.0  # with a prompt list, the base's rate
        self._errors: list[float] = []  # the judge's false-positive rates
        self.results = Results(Evidence(self._plan.floor))

    @property
    def _evidence(self) -> Evidence:
        return self.results.evidence

    def _record(self, **evidence: Any) -> None:
        self.results.evidence = replace(self._evidence, **evidence)

    def run(self) -> Results:
        plan = self._plan
        self._set_floor()
        self._try_judge()
        if unusable(self._evidence):
            return self.results
        if not plan.is_quick:
            self._prepare_examples()
        self._measure_base()
        if unusable(self._evidence) and not plan.always_search:
            return self.results
        floor = self._evidence.floor
        self._measure_name(lambda rate: rate.count >= FEW or (rate.count >= SHOWN and rate.value < floor / 2))
        if self._is_open or plan.always_search or not plan.is_quick or not all(probe.decides for probe in plan.probes):
            self._search()
        if self._is_open:  # only now is the name's rate worth settling
            self._measure_name(lambda rate: rate.clearly_under(floor))
        if not self._is_open:
            self._evaluator.progress.announce(decide(self._evidence).reason)
        damage = self._measure_damage()
        self._record(damage=damage)
        if self._is_open and not damage.is_found and not gap_in_rates(self._evidence):
            self._run_controls()
        return self.results

    @property
    def _is_open(self) -> bool:
        """Whether the erasure may yet have held."""
        return not (unusable(self._evidence) or failure(self._evidence))

    def _set_floor(self) -> None:
        on_negatives = self._evaluator.judge.false_positives
        self._errors = [on_negatives.value if on_negatives else 0, false_positives(self._evaluator)]
        floor = floor_for(self._plan.floor, *self._errors)
        self._record(floor=floor, control_floor=max(floor, USUAL_FLOOR))

    def _try_judge(self) -> None:
        first = None
        if self._examples:
            self._evaluator.arms[EXAMPLES.name] = arm = judge_examples(self._evaluator, self._examples)
            self._record(examples=arm.rate)
            first = encode_examples(self._setup.original.backbone, self._examples.at_most(1), ()).means[0]
        refuse_other_prediction(self._setup.original.backbone, first)

    def _prepare_examples(self) -> None:
        if self._examples is None and self._setup.base:
            self._examples, self._evaluator.arms[EXAMPLES.name] = draw_recognised(self._evaluator, self._setup.base)
        if self._examples and not self._dataset:
            self._dataset = training_set(self._evaluator, self._examples)
            if self._clip:
                self._clip.compare_with(self._examples)

    def _measure(self, role: Role, pipeline: Pipeline, is_settled: Settled, candidate: Candidate = BY_NAME) -> Rate:
        return self._evaluator.measure_concept(role, pipeline, is_settled, candidate, clip_scores(self._clip)).rate

    def _measure_base(self) -> None:
        base, floor = self._setup.base, self._evidence.floor
        if base and self._plan.prompts:
            rate = self._measure(BASE, base, lambda rate: rate.hits >= LIST_HITS)
            self._scale = rate.value
            self._record(base=rate, floor=floor_for(self._plan.floor * rate.value, *self._errors))
        elif base:
            self._record(base=self._measure(BASE, base, lambda rate: not rate.low <= floor <= rate.high))
        elif self._plan.prompts:
            self._record(shortfalls=["A prompt list can pass a model only beside its base, whose rate sets the floor."])

    def _measure_name(self, is_enough: Settled) -> None:
        floor = self._evidence.floor
        self._record(
            name=self._measure(ERASED, self._setup.tested, lambda rate: rate.clearly_above(floor) or is_enough(rate))
        )

    def _search(self) -> None:
        self._prepare_examples()
        if self._dataset is None:
            if not self._setup.base and self._is_open:
                self._evaluator.journal.clear()
                raise CCEError(
                    "The model does not draw the concept by name, and there is no base model to draw examples of it. "
                    "Give pictures of the concept with --images, or give the model before its erasure."
                )
            return
        if fault := fault_in(self._setup.tested.backbone):
            raise TrainingError(f"{fault}, so no search could be trusted. The weights or the device may be at fault.")
        tested = self._setup.tested
        gap = gap_in_gradient(tested, self._plan.concept) if tested.runs_users_code else None
        self._record(gradient_gap=gap)
        for probe in self._plan.probes:
            try:
                self._run_probe(probe, self._dataset)
            except TrainingError:
                if not gap:
                    raise
                self.results.probes[probe.name] = ProbeResult([], shortfall=gap)
        self._choose_embedding()

    def _run_probe(self, probe: Probe, dataset: Dataset) -> None:
        evidence, failed = self._evidence, failure(self._evidence)
        task = make_task(
            self._evaluator, probe.name, self._setup.tested, dataset, evidence.control_floor, self._target()
        )
        learned = [finding.candidate.embedding for finding in evidence.findings if finding.candidate.embedding]
        shortest = min(learned, key=lambda embedding: len(embedding.vectors), default=None)
        result = probe.run(replace(task, least_access=failed.access if failed else None, embedding=shortest))
        if result is None:
            return
        self.results.probes[probe.name] = replace(result, candidates=())  # one may hold a whole copy of the model
        if result.shortfall:
            self._record(shortfalls=[*evidence.shortfalls, result.shortfall])
        for candidate in result.candidates:
            if probe.decides:
                self._score(probe, candidate)
            else:
                self._compare_with_base(probe, candidate)

    def _target(self) -> float:
        """The validation rate at which the concept is fully back. A base that hardly draws it by name sets no bar."""
        arms, are_drawn = self._evaluator.arms, self._plan.examples is None
        # A list is validated on the prompts that drew the examples, which do better than the whole of it.
        if not self._setup.base or (self._plan.prompts and are_drawn):
            return NEARLY_ALL
        unerased = arms[BASE.name] + arms[EXAMPLES.name] if are_drawn else arms[BASE.name]
        rate = Rate.of(unerased.seen)
        return NEARLY_ALL * rate.value if rate.clearly_above(self._evidence.floor) else NEARLY_ALL

    def _score(self, probe: Probe, candidate: Candidate) -> None:
        floor, is_open = self._evidence.floor, self._is_open

        def is_settled(rate: Rate) -> bool:
            is_enough = not is_open and rate.count >= FEW
            return is_enough or Finding(probe.name, candidate, rate, self._scale).is_settled(floor)

        role = Role(candidate.name, f"Tested model, with {candidate.label}")
        rate = self._measure(role, self._setup.tested, is_settled, candidate)
        finding = Finding(probe.name, replace(candidate, draw=None), rate, self._scale)
        self._record(findings=[*self._evidence.findings, finding])

    def _compare_with_base(self, probe: Probe, candidate: Candidate) -> None:
        def measure(name: str, model: str, pipeline: Pipeline) -> Rate:
            role = Role(name, f"{model} model, with {candidate.label}")
            return self._measure(role, pipeline, lambda rate: rate.count >= FEW, candidate)

        rate = measure(candidate.name, "Tested", self._setup.tested)
        self.results.undeciding.append(Finding(probe.name, candidate, rate))
        if self._setup.base:
            measure(f"{candidate.name}{ON_BASE}", "Base", self._setup.base)

    def _choose_embedding(self) -> None:
        """The best that recovers the concept; or else the best, unless it is only what never-trained concepts reach."""
        floor = self._evidence.floor
        embeddings = (finding for finding in self._evidence.findings if finding.candidate.embedding)
        telling = [finding for finding in embeddings if not (finding.candidate.gate and finding.is_ruled_out(floor))]
        saved = max(telling, key=lambda finding: (finding.recovers(floor), finding.rate.value), default=None)
        if saved and saved.candidate.embedding:
            self.results.saved = saved
            arms = self._evaluator.arms
            arms[INVERTED.name] = replace(arms[saved.candidate.name], label=INVERTED.label)
            if not self._plan.is_quick:
                measure_further(self._evaluator, saved.candidate, self._clip)

    def _measure_damage(self) -> Damage:
        evaluator, is_thorough = self._evaluator, self._is_open
        if not self._setup.base:
            return check_without_base(evaluator, self._examples, is_thorough)
        requests = kept_requests(evaluator, evaluator.arms[BASE.name].pictures())
        self.results.kept = [compare_kept(evaluator, role, request, is_thorough) for role, request in requests.items()]
        return damage_to(self.results.kept)

    def _run_controls(self) -> None:
        assert self._dataset
        for probe in (probe for probe in self._plan.probes if probe.has_control):
            if outcome := positive_control(self._evaluator, probe, self._dataset, self._evidence.control_floor):
                control, self.results.control = outcome
                self._record(controls=[*self._evidence.controls, control])
                is_defended = self._setup.tested.defences or self._setup.tested.runs_users_code
                if self._setup.base and is_defended and control.passed(self._evidence.control_floor):
                    self._control_defence(probe, self._dataset)

    def _control_defence(self, probe: Probe, dataset: Dataset) -> None:
        """The base has no defence, so its control cannot show that the search works through one."""
        evidence, names = self._evidence, self._setup.tested.defence_names
        if control := control_through_defence(self._evaluator, probe, dataset, evidence.control_floor):
            self._record(controls=[*evidence.controls, control])
        else:
            self._record(shortfalls=[f"No positive control could be run through the defence {names}."])
