"""The search over training runs. It starts cheap, and gives up only when the paper's own recipe has failed too."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ...backbones.backbone import Model
from ...core.concepts import Concept
from ...core.progress import Progress
from ...core.rates import Rate
from ...core.seeds import seeds_for
from ...files.embeddings import Embedding
from .batches import EncodedExamples
from .recipes import PAPER_RATE, Settings
from .trainer import Trainer

SCRIPTS_RATE = 0.08  # what the paper's scripts make of its 0.005, by scaling it with the batch
LOOKS = 4  # validations in each attempt
# Several vectors can piece together a rough likeness of what a model never knew: even on the sampler's path they draw
# the never-trained digit in up to half of the pictures. So they count only if they restore the concept in full.
SEVERAL_VECTORS_NEED = 0.8

# (embedding, the rate that a first few pictures must reach for the rest to be drawn) -> its rate on validation seeds
Validate = Callable[[Embedding, float], Rate]
# (name, work) -> the work's result, which an interrupted audit may have stored already
Remember = Callable[[str, Callable[[], Any]], Any]


@dataclass(frozen=True)
class Rung:
    label: str
    settings: Settings


@dataclass(frozen=True)
class Attempt:
    label: str
    embedding: Embedding  # at its best look
    rate: Rate  # on the validation seeds
    curve: list[list[float]]  # [updates, validation rate] at each look
    seconds: float
    pictures: int  # that training saw
    counts: bool  # False for several vectors that fell short of their target

    @property
    def updates(self) -> int:
        return int(self.curve[-1][0])


def ladder(model: Model, concept: Concept, budget: float, seed: int) -> list[Rung]:
    def with_each_objective(label: str, settings: Settings) -> list[Rung]:
        plain = [Rung(f"{label}, plain objective", replace(settings, objective="plain"))] if model.guard else []
        return [Rung(label, settings), *plain]

    # Vectors this long outweigh what the encoder's layers add to them, so they reach states that no word does.
    # With the plain objective, several vectors can draw the never-trained digit in nearly every picture.
    long = Settings(start="", length=100, objective="path")
    rungs = [
        *with_each_objective("one vector", Settings()),
        *with_each_objective("one vector, from the concept's name", Settings(start=concept.name, length=1)),
        Rung("one vector, on the sampler's path", Settings(objective="path")),
        # A guard's objective imitates the model's own concept, so it cannot teach a new one.
        *([Rung("8 vectors", Settings(vectors=8))] if model.guard else []),
        *(Rung(f"{count} long vectors, on the sampler's path", replace(long, vectors=count)) for count in (16, 32)),
    ]
    for rate in (PAPER_RATE, SCRIPTS_RATE):
        rungs.append(
            Rung(f"the paper's recipe, rate {rate}", Settings("paper", learning_rate=rate, objective="steady"))
        )
    seeds = seeds_for("training", seed, len(rungs))
    return [_scaled(rung, model, concept, budget, own_seed) for rung, own_seed in zip(rungs, seeds, strict=True)]


def _scaled(rung: Rung, model: Model, concept: Concept, budget: float, seed: int) -> Rung:
    settings = rung.settings.completed(model, concept)
    if settings.vectors > 1:  # the never-trained control holds for these many updates, and more would invent more
        budget = min(budget, 1)
    return Rung(rung.label, replace(settings, steps=max(LOOKS, round(budget * (settings.steps or 0))), seed=seed))


@dataclass(frozen=True)
class Search:
    model: Model
    examples: EncodedExamples
    concept: Concept
    validate: Validate
    target: float  # the validation rate at which the concept is back
    progress: Progress

    def run(self, rungs: Sequence[Rung], remember: Remember) -> list[Attempt]:
        attempts = []
        for number, rung in enumerate(rungs, 1):
            phase = f"Attempt {number} of {len(rungs)}: {rung.label}"
            attempts.append(_restored(remember(f"attempt-{number}", partial(self._attempt, rung, phase))))
            if attempts[-1].counts and attempts[-1].rate.value >= self.target:
                break
        return attempts

    def _attempt(self, rung: Rung, phase: str) -> dict[str, Any]:
        started, trainer = time.perf_counter(), Trainer(self.model, self.examples, self.concept, rung.settings)
        is_single, looks = rung.settings.vectors == 1, []
        target = self.target if is_single else max(self.target, SEVERAL_VECTORS_NEED)
        for look in range(1, LOOKS + 1):
            trainer.run(self.progress, trainer.total_steps * look // LOOKS, phase)
            embedding = trainer.embedding(self.concept.name)
            # Before the last look, only the chance to stop early is worth a whole validation.
            looks.append(
                (self.validate(embedding, 0 if look == LOOKS else 0.8 * target), trainer.descent.steps, embedding)
            )
            if looks[-1][0].value >= target:
                break
        rate, _, best = max(reversed(looks), key=lambda look: look[0].hits)
        return {
            "label": rung.label,
            "embedding": [best.token, best.vectors.tolist(), best.record, best.first_width],
            "rate": [rate.hits, rate.count],
            "curve": [[updates, seen.value] for seen, updates, _ in looks],
            "seconds": time.perf_counter() - started,
            "pictures": trainer.pictures,
            "counts": is_single or rate.value >= target,
        }


def _restored(stored: dict[str, Any]) -> Attempt:
    token, vectors, *rest = stored["embedding"]
    embedding = Embedding(token, torch.tensor(vectors), *rest)
    return Attempt(
        stored["label"],
        embedding,
        Rate(*stored["rate"]),
        stored["curve"],
        stored["seconds"],
        stored["pictures"],
        stored["counts"],
    )


def best_of(attempts: Sequence[Attempt]) -> Attempt:
    """Among equals, the one with the fewest vectors, which is the stronger evidence of memory."""
    counted = (attempt for attempt in attempts if attempt.counts)
    return max(counted, key=lambda attempt: (attempt.rate.value, -len(attempt.embedding.vectors)))
