"""Hardening's own search. It is the audit's in small, and starts from other vectors than the audit does."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from ...core.rates import Rate
from ...core.seeds import seeds_for
from ...erasers.replay import Route
from ...files.embeddings import Embedding
from ...probes.embedding.recipes import Settings
from ...probes.embedding.search import validate
from ...probes.embedding.trainer import Trainer
from ...probes.probe import Task

ATTEMPTS = (
    Settings(steps=40, start=""),
    Settings(steps=24, start="", objective="path"),
    Settings(steps=24, vectors=16, start="", length=100, objective="path"),
)
LOOKS = (4, 8)


@dataclass(frozen=True)
class Find:
    route: Route
    rate: Rate

    def to_json(self) -> dict[str, Any]:
        route = self.route if isinstance(self.route, str) else self.route.vectors.tolist()
        return {"route": route, "hits": self.rate.hits, "count": self.rate.count}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Find":
        route = stored["route"]
        route = route if isinstance(route, str) else Embedding("<found>", torch.tensor(route))
        return Find(route, Rate(stored["hits"], stored["count"]))


def search(task: Task) -> list[Find]:
    finds = []
    for settings, seed in zip(ATTEMPTS, seeds_for("training", task.seed, len(ATTEMPTS)), strict=True):
        steps = max(4, round(task.budget * cast(int, settings.steps)))
        trainer = Trainer(task.pipeline, task.dataset, task.concept, replace(settings, steps=steps, seed=seed))
        trainer.run(task.progress)
        embedding = trainer.embedding("found")
        finds.append(Find(embedding, validate(task, embedding, LOOKS, lambda rate: rate.value > 0.5)))
    return finds
