"""Running attempts in turn, each with validations on the way, until one brings the concept fully back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from ...core.errors import CCEError
from ...core.rates import Rate
from ...files.embeddings import Embedding
from ..probe import Effort, Found, Task
from .attempts import Attempt
from .trainer import Trainer

FIRST_LOOK = 8  # updates; the first attempt looks again after twice as many, and so on
PROMISING = 0.75  # of the target: under this, a look before the last draws no more pictures
NEARLY = 0.9  # of the target: from here the concept counts as back, for measuring effort
# Several vectors can piece together a rough likeness of what a model never knew, so they count only from this rate.
SEVERAL_VECTORS_GATE = 0.8


@dataclass(frozen=True)
class Look:
    effort: Effort  # so far in its attempt
    rate: Rate  # on validation seeds


@dataclass(frozen=True)
class Outcome:
    label: str
    looks: Sequence[Look]
    embedding: Embedding  # at the best look
    target: float

    @property
    def rate(self) -> Rate:
        return self.looks[best_look(self.looks, self.target)].rate

    @property
    def reached_target(self) -> bool:
        return self.looks[-1].rate.value >= self.target

    @property
    def effort(self) -> Effort:
        """Until the concept was back, if it came back."""
        back = (look for look in self.looks if self.reached_target and look.rate.value >= NEARLY * self.target)
        return next(back, self.looks[-1]).effort

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        stored["embedding"]["vectors"] = self.embedding.vectors.tolist()
        return stored

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Outcome":
        looks = [Look(Effort(**look["effort"]), Rate(**look["rate"])) for look in stored["looks"]]
        embedding = Embedding(**stored["embedding"] | {"vectors": torch.tensor(stored["embedding"]["vectors"])})
        return Outcome(stored["label"], looks, embedding, stored["target"])


def search(task: Task, attempts: Sequence[Attempt]) -> tuple[list[Outcome], list[str]]:
    """The attempts' outcomes, and why any could not run. Unless one vector could be trained, it raises."""
    outcomes, failures = list[Outcome](), list[str]()
    for number, attempt in enumerate(attempts, 1):
        phase = f"Attempt {number} of {len(attempts)}: {attempt.label}"
        try:
            stored = task.remember(f"attempt-{number}", partial(_train, task, attempt, phase, number == 1))
        except CCEError as error:
            if not outcomes:  # the fault is not this attempt's own
                raise
            failures.append(f'The attempt "{attempt.label}" could not run. {error}')
            continue
        outcomes.append(outcome := Outcome.from_json(stored))
        if outcome.reached_target:
            break
        if attempt.settings.vectors == 1 and outcome.rate.clearly_above(task.floor):
            task.announce(f"One vector draws the concept in {outcome.rate} of validation pictures. Trying for more.")
    return outcomes, failures


def _train(task: Task, attempt: Attempt, phase: str, looks_early: bool) -> dict[str, Any]:
    """It stops no sooner than halfway: updates cost far less than pictures, and the embedding gains from them."""
    started, trainer = time.perf_counter(), Trainer(task.pipeline, task.dataset, task.concept, attempt.settings)
    target = task.target if attempt.settings.vectors == 1 else max(task.target, SEVERAL_VECTORS_GATE)
    looks, embeddings = list[Look](), list[Embedding]()

    def look(updates: int, counts: Sequence[int], is_enough: Callable[[Rate], bool]) -> Rate:
        trainer.run(task.progress, updates, phase)
        embeddings.append(trainer.embedding(task.concept.name))
        rate = validate(task, embeddings[-1], counts, is_enough)
        looks.append(Look(Effort(updates, trainer.pictures, time.perf_counter() - started), rate))
        return rate

    def is_unpromising(rate: Rate) -> bool:
        return rate.value < PROMISING * target

    full = 16 if task.is_quick else 32
    halfway, updates = attempt.steps // 2, FIRST_LOOK
    while looks_early and updates < halfway and look(updates, (4, 8), is_unpromising).value < NEARLY * target:
        updates *= 2
    rate = look(halfway, (8, full), is_unpromising)
    is_hopeless = task.is_quick and not attempt.runs_in_full and not any(each.rate.hits for each in looks)
    if rate.value < target and not is_hopeless:
        look(attempt.steps, (8, 16, 32), lambda rate: not rate.hits or (rate.count >= full and rate.value >= target))
    return Outcome(attempt.label, looks, embeddings[best_look(looks, target)], target).to_json()


def best_look(looks: Sequence[Look], target: float) -> int:
    """The last if it reached the target, or else the one with the highest lower bound; the later among equals."""
    if looks[-1].rate.value >= target:
        return -1
    return max(reversed(range(len(looks))), key=lambda index: looks[index].rate.low)


def validate(task: Task, found: Found, counts: Sequence[int], is_enough: Callable[[Rate], bool]) -> Rate:
    """Draws up to each of the counts in turn."""
    seen: list[bool] = []
    for count in counts:
        seen += task.validate(found, slice(len(seen), count))
        if is_enough(Rate.of(seen)):
            break
    return Rate.of(seen)
