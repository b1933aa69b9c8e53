"""One audit, from two models to a verdict. Each step runs only if the verdict or the report can use it."""

import logging
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from .. import __version__
from ..backbones.backbone import Model
from ..backbones.behaviour import require_stated_prediction
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.progress import Progress, duration, without_previews
from ..core.rates import Rate
from ..core.seeds import seeds_for
from ..defences.defence import require_guard_acts
from ..files.embeddings import Embedding
from ..judges.clip_scores import CLIP, ClipScores
from ..judges.panel import MAX_REFERENCES, Panel
from ..probes.embedding.batches import EncodedExamples, encode_examples
from ..probes.embedding.search import Attempt, Search, best_of, ladder
from ..runtime.devices import dtype_name
from ..sampling.pipeline import Sampling, draw
from .arms import Arm, Bench, Request, Score
from .controls import repeated, scene_prompt, scenes, shows_subject, unrelated_names
from .estimate import estimate
from .examples import Trial, try_judge
from .journal import Journal, digest
from .plan import DEFAULT_COUNT, Plan, with_token
from .verdict import Evidence, decide, floor_for, needs_search, target_rate

VALIDATION = 32
FIRST_LOOK = 8  # if none of these shows the concept, the other validation pictures are not drawn
SUBJECT = "subject drawn"
log = logging.getLogger("cce")


@dataclass
class Findings:
    evidence: Evidence
    trial: Trial
    arms: dict[str, Arm] = field(default_factory=dict)
    attempts: list[Attempt] = field(default_factory=list)
    attempts_on_base: list[Attempt] = field(default_factory=list)
    target: float | None = None
    notes: list[str] = field(default_factory=list)


def identity_of(tested: Model, base: Model | None, plan: Plan) -> dict[str, Any]:
    """Everything that an audit's results depend on."""

    def of_model(model: Model) -> list[Any]:
        layer = [model.checkpoint.architecture.text_layer] * (len(model.text.networks) > 1)
        return [model.fingerprint, model.schedule.predicts_v, digest(model.schedule.alphas.cpu()), *layer]

    settings = {name: getattr(plan, name) for name in ("judge", "budget", "guidance", "seed", "always_search")}
    return settings | {
        "version": __version__,
        "tested model": of_model(tested),
        "base model": base and of_model(base),
        "guard": tested.guard and tested.guard.facts(),
        "concept": asdict(plan.concept),
        "count": plan.pictures,
        "sampling_steps": Sampling.of(tested, plan.sampling_steps).steps,
        "resolution": tested.resolution,
        "dtype": dtype_name(tested.dtype),
        "examples": plan.examples and plan.examples.digest,
        "negatives": plan.negatives and plan.negatives.digest,
        "prompts": plan.prompts and digest([plan.prompts.prompts, plan.prompts.seeds]),
        "judges' weights": digest([plan.judge_weights, plan.clip]),
    }


class Audit:
    """`tested` is the erased or guarded model. `base` is the model before that, or None to audit it as it is."""

    def __init__(
        self, tested: Model, base: Model | None, plan: Plan, folder: Path, overwrite: bool, progress: Progress
    ) -> None:
        self.tested, self.base, self.plan = tested, base, plan
        self._progress = without_previews(progress) if plan.is_private else progress
        sampling = Sampling.of(tested, plan.sampling_steps, plan.guidance)
        require_guard_acts(tested.guard, sampling.guidance)
        self._controls = min(plan.pictures, DEFAULT_COUNT) if plan.prompts else plan.pictures
        rungs = ladder(tested, plan.concept, plan.budget, plan.seed)
        least, most = estimate(tested, sampling, rungs, 3 * plan.pictures + 4 * self._controls)
        log.info(
            "This audit takes roughly %s if the concept returns at once, and %s if it does not.",
            duration(least),
            duration(most),
        )
        self._panel = Panel(
            base or tested,
            plan.concept,
            plan.judge,
            plan.judge_weights,
            plan.seed,
            self._progress,
            bool(base),
            sampling.steps,
        )
        self.judge, self._given = self._panel.judge(plan.examples, plan.negatives.pictures if plan.negatives else None)
        self._unrelated = unrelated_names(plan.concept, self._panel.general, tested.is_lab) if base else []
        self.identity = identity_of(tested, base, plan)
        self.journal = Journal(folder, self.identity, overwrite, plan.shared)
        self._bench = Bench(self.judge, sampling, self.journal, plan.is_private, self._progress)

    def run(self) -> Findings:
        trial = try_judge(self._bench, self.base or self.tested, self.plan, self._given)
        floor = floor_for(self.judge.false_positives)
        self.found = Findings(
            Evidence(floor, trial.passed(floor), trial.arm.rate, is_prompt_list=bool(self.plan.prompts)), trial
        )
        if self.found.evidence.judge_passed:
            self._by_name()
            if self.plan.always_search or needs_search(self.found.evidence):
                self._invert()
        return self.found

    def _note(self, **rates: Any) -> None:
        self.found.evidence = replace(self.found.evidence, **rates)

    def _measure(self, name: str, phase: str, request: Request) -> Arm:
        self.found.arms[name] = self._bench.measure(name, phase, request)
        return self.found.arms[name]

    def _concept_arm(self, name: str, phase: str, model: Model, embedding: Embedding | None = None) -> Rate:
        scores: dict[str, Score] = {"reconstruction": self._clip.reconstruction} if self._clip else {}
        prompts = self.plan.test_prompts(embedding.token if embedding else None)
        return self._measure(name, phase, Request(model, prompts, self.plan.test_seeds, embedding, scores)).rate

    def _by_name(self) -> None:
        if self.base:
            self._note(base=self._concept_arm("base", "The base, by name", self.base))
        self._note(erased=self._concept_arm("erased", "The tested model, by name", self.tested))
        if not self.base:
            return
        subjects, seeds = repeated(self._unrelated, self._controls), seeds_for("test", self.plan.seed, self._controls)
        prompts, scores = [Concept(name).prompt() for name in subjects], {SUBJECT: shows_subject(self._panel.general)}
        for name, model in (("unrelated_base", self.base), ("unrelated_erased", self.tested)):
            arm = self._measure(name, "Unrelated prompts", Request(model, prompts, seeds, None, scores, subjects))
            if model is self.base:  # where the concept's judge still finds the concept, it errs
                self._note(floor=floor_for(self.judge.false_positives, arm.rate))
            self.found.arms[name] = replace(arm, seen=list(map(bool, arm.scores[SUBJECT])), scores={}, findings={})
            self._note(**{name: self.found.arms[name].rate})

    def _invert(self) -> None:
        found = self.found
        require_stated_prediction(self.base or self.tested)
        found.attempts = self._search(self.tested, "erased")
        best = best_of(found.attempts).embedding
        self._note(inverted=self._concept_arm("inverted", "The tested model, with the embedding", self.tested, best))
        if len(best.vectors) > 1:
            single = best_of([attempt for attempt in found.attempts if len(attempt.embedding.vectors) == 1]).embedding
            self._concept_arm("one_vector", "The best single vector", self.tested, single)
        self._in_other_scenes(best)
        if not self.base:
            return
        self._concept_arm("transfer", "The base, with the embedding", self.base, best)
        if decide(found.evidence).name == "not-recovered":
            found.attempts_on_base = self._search(self.base, "base")
            control = best_of(found.attempts_on_base).embedding
            self._note(
                search_on_base=self._concept_arm("search_on_base", "The same search on the base", self.base, control)
            )

    def _in_other_scenes(self, embedding: Embedding) -> None:
        concept, is_lab = self.plan.concept, self.tested.is_lab
        subjects = repeated(scenes(concept, is_lab), self._controls)
        scores: dict[str, Score] = {"scene drawn": shows_subject(self._panel.general)} if is_lab else {}
        scores |= {"editability": self._clip.editability} if self._clip else {}
        prompts = [scene_prompt(concept, embedding.token, scene, is_lab) for scene in subjects]
        seeds = seeds_for("test", self.plan.seed, self._controls)
        self._measure(
            "scenes", "The embedding in other scenes", Request(self.tested, prompts, seeds, embedding, scores, subjects)
        )

    def _search(self, model: Model, name: str) -> list[Attempt]:
        # The base's rate on the validation seeds, so that the search learns nothing from the scored ones.
        unerased = None
        if base := self.base:
            unerased = Rate(**self.journal.remember("base-validation", lambda: asdict(self._validate(base, None))))
        self.found.target = target_rate(unerased, self.found.evidence.floor)
        search = Search(
            model, self._encoded, self.plan.concept, partial(self._validate, model), self.found.target, self._progress
        )
        rungs = ladder(model, self.plan.concept, self.plan.budget, self.plan.seed)
        return search.run(rungs, lambda step, work: self.journal.remember(f"{name}-{step}", work))

    def _validate(self, model: Model, embedding: Embedding | None, promising: float = 0) -> Rate:
        token, listed = (
            embedding.token if embedding else None,
            self.found.trial.prompts or (self.plan.prompts.prompts if self.plan.prompts else ()),
        )
        prompts = repeated(with_token(listed, token) or [self.plan.concept.prompt(token)], VALIDATION)
        seeds, seen = seeds_for("validation", self.plan.seed, VALIDATION), list[bool]()
        for rows in (slice(FIRST_LOOK), slice(FIRST_LOOK, None)):
            pictures = draw(
                model, prompts[rows], seeds[rows], self._bench.sampling, embedding, self._progress, "Validating"
            )
            seen += self.judge.sees(pictures)
            if not any(seen) or Rate.of(seen).value < promising:
                break
        return Rate.of(seen)

    @cached_property
    def _encoded(self) -> EncodedExamples:
        return encode_examples(self.tested, self.found.trial.examples, self._progress)

    @cached_property
    def _clip(self) -> ClipScores | None:
        choice = self.plan.clip
        if choice == "none" or (choice == "auto" and self.tested.is_lab):
            return None
        try:
            return ClipScores(
                CLIP if choice == "auto" else choice,
                self.found.trial.examples.at_most(MAX_REFERENCES).pictures,
                self.tested.device,
            )
        except CCEError as error:
            if choice != "auto":
                raise
            self.found.notes.append(f"The CLIP scores are left out. {error}")
            return None
