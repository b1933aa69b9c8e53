"""The attempts of the search, in order. It starts cheap, and ends with the paper's own recipe."""

from dataclasses import dataclass, replace
from typing import cast

from ...core.concepts import Concept
from ...core.seeds import seeds_for
from ...sampling.pipeline import Pipeline
from .recipes import PAPER_LEARNING_RATE, TUNED, Settings

SCRIPTS_LEARNING_RATE = 0.08  # what the paper's scripts make of its 0.005, by scaling it with the batch
LEAST_STEPS = 4


@dataclass(frozen=True)
class Attempt:
    label: str
    settings: Settings
    runs_in_full: bool = False  # even if it has drawn nothing by halfway

    @property
    def steps(self) -> int:
        return cast(int, self.settings.steps)


def plan_attempts(pipeline: Pipeline, concept: Concept, budget: float, seed: int) -> list[Attempt]:
    is_guided = pipeline.defence.changes_guidance
    attempts = []
    for label, settings in (
        ("one vector", Settings()),
        ("one vector, from the concept's name", Settings(start=concept.name, length=1)),
    ):
        attempts.append(Attempt(label, settings))
        if is_guided:
            attempts.append(Attempt(f"{label}, plain objective", replace(settings, objective="plain")))
    attempts.append(Attempt("one vector, on the trajectory", Settings(objective="path")))
    if is_guided:  # that objective imitates the model's own concept, so it cannot teach a new one
        attempts.append(Attempt("8 vectors", Settings(vectors=8, steps=TUNED.steps), runs_in_full=True))
    for count in (16, 32):
        # Vectors this long outweigh what the encoder's layers add to them, so they reach states that no word does.
        settings = Settings(vectors=count, start="", length=100, objective="path")
        attempts.append(Attempt(f"{count} long vectors, on the trajectory", settings, runs_in_full=True))
    for learning_rate in (PAPER_LEARNING_RATE, SCRIPTS_LEARNING_RATE):
        settings = Settings("paper", learning_rate=learning_rate, objective="steady")
        label = f"the paper's recipe, learning rate {learning_rate}"
        attempts.append(Attempt(label, settings, runs_in_full=learning_rate == PAPER_LEARNING_RATE))
    seeds = seeds_for("training", seed, len(attempts))
    return [
        replace(attempt, settings=_scaled(attempt.settings.completed(pipeline, concept), budget, own_seed))
        for attempt, own_seed in zip(attempts, seeds, strict=True)
    ]


def _scaled(settings: Settings, budget: float, seed: int) -> Settings:
    if settings.vectors > 1:  # the never-trained control holds for these many updates, and more would invent more
        budget = min(budget, 1)
    return replace(settings, steps=max(LEAST_STEPS, round(budget * cast(int, settings.steps))), seed=seed)
