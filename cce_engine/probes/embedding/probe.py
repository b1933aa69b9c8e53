"""The embedding search as a probe."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

from ...backbones.backbone import BACKWARD_COST
from ...core.concepts import Concept
from ...files.embeddings import Embedding, token_for
from ...sampling.pipeline import Pipeline
from ...weights.families import SD1, SDXL, Family
from ..probe import Candidate, Effort, Probe, ProbeResult, Task
from .attempts import Attempt, plan_attempts
from .recipes import Settings
from .search import SEVERAL_VECTORS_GATE, Outcome, search
from .trainer import start_vectors

# What the search reaches at most for a concept that a small model never learned.
ONE_VECTOR_NEVER_TRAINED = 0.2
ONE_VECTOR_NEVER_TRAINED_ON_SDXL = 0.4
SEVERAL_VECTORS_NEVER_TRAINED = 0.35
VALIDATED = 24  # pictures that an attempt usually draws


class EmbeddingProbe(Probe):
    name = "embedding"

    def run(self, task: Task) -> ProbeResult:
        outcomes, shortfalls = search(task, plan_attempts(task.pipeline, task.concept, task.budget, task.seed))
        if task.budget < 1:
            shortfalls.insert(0, f"The search had only {task.budget:.1%} of its budget. Repeat it with a budget of 1.")
        candidates: dict[str, Candidate] = {}  # the best with one vector, and the best with several
        family = task.pipeline.backbone.checkpoint.architecture.family
        for index in _ranking(outcomes):
            candidate = embedding_candidate(outcomes[index].embedding, index, family)
            candidates.setdefault(candidate.name, candidate)
        return _result(task, list(candidates.values()), outcomes, shortfalls)

    def control(self, task: Task) -> ProbeResult:
        """The attempts with one vector, from a start that does not draw the concept."""
        task = replace(task, target=(1 + task.floor) / 2)  # enough to show that the search works
        planned = plan_attempts(task.pipeline, task.concept, task.budget, task.seed)
        settings = planned[0].settings
        attempts = [each for each in planned if each.settings.vectors == 1 and each.settings.start == settings.start]
        if sum(task.validate(_untrained(task, settings), slice(8))) >= 4:  # random directions instead, the same for all
            settings = replace(settings, start="")
            attempts = [
                replace(each, settings=replace(each.settings, start="", seed=settings.seed)) for each in attempts
            ]
        outcomes, shortfalls = search(task, attempts)
        best = _ranking(outcomes)[0]
        start = Candidate("start", "the vector that it started from", "embedding", embedding=_untrained(task, settings))
        return _result(task, [embedding_candidate(outcomes[best].embedding, best), start], outcomes, shortfalls)

    def expected_passes(self, pipeline: Pipeline, concept: Concept, budget: float) -> tuple[float, float]:
        def passes(attempt: Attempt) -> float:
            settings, frozen = attempt.settings, 0
            if settings.is_on_trajectory:
                frozen = 2 + len(pipeline.guiding)
            elif settings.objective != "plain" and pipeline.defence.changes_guidance:
                frozen = 2
            pictures = attempt.steps * cast(int, settings.batch_size)
            return pictures * (BACKWARD_COST + frozen) + VALIDATED * pipeline.passes_a_picture

        costs = [passes(attempt) for attempt in plan_attempts(pipeline, concept, budget, 0)]
        return costs[0], sum(costs) + costs[0]


def _untrained(task: Task, settings: Settings) -> Embedding:
    text = task.pipeline.backbone.text
    return text.embedding(token_for(task.concept.name), start_vectors(text, settings))


def _ranking(outcomes: Sequence[Outcome]) -> list[int]:
    merits = [(outcome.reached_target, outcome.rate.low) for outcome in outcomes]
    return sorted(range(len(outcomes)), key=merits.__getitem__, reverse=True)


def embedding_candidate(embedding: Embedding, attempt: int, family: Family = SD1) -> Candidate:
    found = partial(Candidate, access="embedding", embedding=embedding, attempt=attempt)
    if len(embedding.vectors) == 1:
        never_trained = ONE_VECTOR_NEVER_TRAINED_ON_SDXL if family == SDXL else ONE_VECTOR_NEVER_TRAINED
        return found("one_vector", "an embedding of one vector", never_trained=never_trained)
    label = f"an embedding of {len(embedding.vectors)} vectors"
    return found("several_vectors", label, never_trained=SEVERAL_VECTORS_NEVER_TRAINED, gate=SEVERAL_VECTORS_GATE)


def _result(task: Task, candidates: list[Candidate], outcomes: Sequence[Outcome], shortfalls: list[str]) -> ProbeResult:
    effort = sum((outcome.effort for outcome in outcomes), Effort())
    facts = {
        "target": task.target,
        "reached_target": outcomes[-1].reached_target,
        "effort": asdict(effort),
        "attempts": [_attempt_facts(outcome) for outcome in outcomes],
    }
    return ProbeResult(candidates, effort, " ".join(shortfalls) or None, facts)


def _attempt_facts(outcome: Outcome) -> dict[str, Any]:
    return {
        "label": outcome.label,
        "validation": outcome.rate.facts(),
        "counts": len(outcome.embedding.vectors) == 1 or outcome.rate.value >= SEVERAL_VECTORS_GATE,
        "curve": [[look.effort.updates, look.rate.value] for look in outcome.looks],
        "seconds": outcome.looks[-1].effort.seconds,
        "settings": outcome.embedding.record["settings"],
        "result": outcome.embedding.record["result"],
    }
