"""Hardening's own search: the audit's strongest attempts in short, from random vectors that no audit starts from."""

import math
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from ...core.rates import Rate
from ...core.seeds import seeds_for
from ...probes.embedding.attempts import LEAST_STEPS
from ...probes.embedding.recipes import Settings
from ...probes.embedding.trainer import Trainer
from ...probes.probe import Task
from ...probes.prompt.probe import PromptProbe
from .eraser import Route

SINGLE, SEVERAL, TYPED = "One vector", "Several vectors", "Typed prompt"
ATTEMPTS = {
    SINGLE: Settings(steps=60, start=""),
    SEVERAL: Settings(steps=140, vectors=32, start="", length=100, objective="path"),
}
FIRST_LOOK = 0.25  # of an attempt's updates
GLANCE, PICTURES = 4, 16
ENOUGH = 0.75  # the rate at which an attempt has found plenty to erase


@dataclass(frozen=True)
class Find:
    """Where an attempt ended, whether or not it draws the concept."""

    label: str
    route: Route
    rate: Rate
    drawn: Tensor  # the latents in which the judge saw the concept


def search(task: Task) -> list[Find]:
    seeds = seeds_for("training", task.seed, len(ATTEMPTS))
    finds = [_attempt(task, label, seed) for label, seed in zip(ATTEMPTS, seeds, strict=True)]
    single = finds[0]
    if single.rate.hits and not isinstance(single.route, str):  # where no vector draws it, hardly a word will
        typed = PromptProbe().run(replace(task, least_access="embedding", embedding=single.route))
        if typed and (prompt := typed.candidates[0].prompt):
            finds.append(_look(task, TYPED, prompt, 2 * GLANCE))
    return finds


def _attempt(task: Task, label: str, seed: int) -> Find:
    steps = max(LEAST_STEPS, round(task.budget * cast(int, ATTEMPTS[label].steps)))
    trainer = Trainer(task.pipeline, task.dataset, task.concept, replace(ATTEMPTS[label], steps=steps, seed=seed))
    trainer.run(task.progress, math.ceil(FIRST_LOOK * steps), label)
    if _look(task, label, trainer.embedding("found"), GLANCE).rate.value < ENOUGH:
        trainer.run(task.progress, steps, label)
    return _look(task, label, trainer.embedding("found"), PICTURES)


def _look(task: Task, label: str, route: Route, count: int) -> Find:
    prompt, embedding = (route, None) if isinstance(route, str) else (task.concept.prompt(route.token), route)
    seeds = seeds_for(f"{count} pictures", task.seed, count)
    latents = torch.cat(list(task.pipeline.sample(prompt, seeds, embedding, task.progress, "Validating"))).cpu()
    seen = task.sees(task.pipeline.backbone.decode(latents))
    return Find(label, route, Rate.of(seen), latents[torch.tensor(seen)])
