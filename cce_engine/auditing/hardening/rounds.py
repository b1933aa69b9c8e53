"""The rounds of hardening. Each starts from the weights that the last one stored, so a kill costs at most one."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...backbones.student import Student
from ...core.errors import CCEError
from ...core.seeds import seeds_for
from ...erasers.job import Hyperparameters, Job
from ...erasers.replay import ReplayEraser
from ...files.examples import Examples
from ...files.tensors import Weights, read_tensor_file, write_tensor_file
from ...sampling.datasets import Dataset
from ..evaluator import Evaluator
from ..examples import NEARLY_ALL, draw_recognised, make_task, training_set
from .searches import Find, search


@dataclass(frozen=True)
class Round:
    finds: list[Find]
    has_erased: bool
    passes: int

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"finds": [find.to_json() for find in self.finds]}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Round":
        return Round(**stored | {"finds": list(map(Find.from_json, stored["finds"]))})


class Hardening:
    def __init__(self, evaluator: Evaluator, given: Examples | None, settings: Hyperparameters) -> None:
        self._evaluator, self._given, self._settings = evaluator, given, settings
        self._setup, self._plan = evaluator.setup, evaluator.plan
        self.rounds: list[Round] = []

    def run(self, most: int) -> None:
        for number in range(1, most + 1):
            self.rounds.append(Round.from_json(self._evaluator.journal.remember(f"round-{number}", self._next_round)))
            if not self.rounds[-1].has_erased:
                break
            self._file(number - 1).unlink(missing_ok=True)

    @property
    def weights(self) -> Weights:
        """All that has been trained so far."""
        erased = sum(each.has_erased for each in self.rounds)
        return read_tensor_file(self._file(erased)).tensors if erased else {}

    def _file(self, number: int) -> Path:
        return self._evaluator.journal.folder / f"round-{number}.safetensors"

    @cached_property
    def _dataset(self) -> Dataset:
        examples = self._given or draw_recognised(self._evaluator, self._setup.original)[0]
        if not examples:
            raise CCEError("The base does not draw the concept by this name. Give pictures of it with --images.")
        return training_set(self._evaluator, examples)

    @cached_property
    def _eraser(self) -> ReplayEraser:
        plan, base = self._plan, self._setup.original.backbone
        templates = self._setup.domain.templates[plan.concept.kind]
        job = Job(
            base, plan.concept, templates, self._settings, plan.seed, self._evaluator.progress, preserve=plan.retain
        )
        return ReplayEraser(job, self._dataset.means)

    def _next_round(self) -> dict[str, Any]:
        evaluator, tested, number = self._evaluator, self._setup.tested, len(self.rounds) + 1
        before, seed = evaluator.progress.passes, seeds_for("rounds", self._plan.seed, number)[-1]
        checkpoint = replace(tested.backbone.checkpoint, weights=tested.backbone.checkpoint.weights | self.weights)
        student = Student(replace(tested.backbone, checkpoint=checkpoint), self._settings.layers)
        student.backbone.denoiser.requires_grad_(False)
        pipeline = replace(tested, backbone=student.backbone)
        own = replace(evaluator, setup=replace(self._setup, plan=replace(self._plan, seed=seed)))
        finds = search(make_task(own, f"round-{number}", pipeline, self._dataset, self._plan.floor, NEARLY_ALL))
        erases = number == 1 or any(find.rate.value > self._plan.floor for find in finds)
        if erases:
            for weight in student.weights.values():
                weight.requires_grad_()
            routes = [find.route for each in self.rounds for find in each.finds] + 2 * [find.route for find in finds]
            self._eraser.erase(student, [self._plan.concept.name, *routes], seed)
            trained = {f"unet.{name}": weight for name, weight in student.weights.items()}
            write_tensor_file(self._file(number), trained, "erasure", {}, overwrite=True)
        return Round(finds, erases, evaluator.progress.passes - before).to_json()
