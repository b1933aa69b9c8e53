"""The rounds of hardening. Each starts from the weights that the last one stored, so a kill costs at most one.

No picture or latent is stored: a resumed run draws them again.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from ...backbones.prediction_type import refuse_other_prediction
from ...backbones.soundness import fault_in
from ...core.errors import CCEError, TrainingError
from ...core.rates import Rate, RateFacts
from ...core.seeds import seeds_for
from ...core.templates import cycled, fill
from ...erasers.job import Hyperparameters, Job
from ...files.embeddings import Embedding, token_for
from ...files.examples import Examples
from ...files.tensors import Weights, read_tensor_file, write_tensor_file
from ...judges.neighbours import nearest_concepts
from ...probes.embedding.attempts import LEAST_STEPS
from ...runtime.devices import release_memory
from ...sampling.datasets import Dataset
from ..damage import NEAREST, REFERENCES, retained_concepts
from ..evaluator import Evaluator
from ..examples import NEARLY_ALL, draw_recognised, judge_examples, make_task, training_set
from .eraser import ReplayEraser, Route, frozen_student
from .search import SEVERAL, search

LEAST_PICTURES = 16  # to keep, whatever the budget
FAILED_SHARE = 0.5  # of the floor: a search has failed if it stays under this, since the audit's is longer


class Round(TypedDict):
    rates: dict[str, RateFacts]  # of its search, by attempt
    has_found: bool
    passes: int


class Rounds:
    def __init__(self, evaluator: Evaluator, given: Examples | None, settings: Hyperparameters) -> None:
        self._evaluator, self._given = evaluator, given
        self._setup, self._plan = setup, plan = evaluator.setup, evaluator.plan
        pictures = max(LEAST_PICTURES, round(min(plan.budget, 1) * settings.pictures))
        settings = replace(settings, steps=max(LEAST_STEPS, round(plan.budget * settings.steps)), pictures=pictures)
        templates = setup.domain.templates[plan.concept.kind]
        self._job = Job(setup.original.backbone, plan.concept, templates, settings, plan.seed, evaluator.progress)
        self._routes: list[Route] = [plan.concept.prompt()]
        self.done: list[Round] = []

    def next(self) -> Round:
        """Searches, then erases. Several long vectors are erased even if they only came near.

        A prompt or a single vector that fails has mostly settled on a neighbour, which must be kept.
        """
        stored = self._evaluator.journal.remember(f"round-{len(self.done) + 1}", self._search_and_erase)
        self._file(len(self.done)).unlink(missing_ok=True)
        for route in stored.pop("routes"):
            self._routes.append(route if isinstance(route, str) else Embedding(token_for("found"), torch.tensor(route)))
        self.done.append(stored)
        release_memory()
        return self.done[-1]

    @property
    def weights(self) -> Weights:
        """As the last round left them."""
        return read_tensor_file(self._file(len(self.done))).tensors if self.done else {}

    def _file(self, number: int) -> Path:
        return self._evaluator.journal.folder / f"round-{number}.safetensors"

    def _search_and_erase(self) -> dict[str, Any]:
        number, before = len(self.done) + 1, self._evaluator.progress.passes
        job = replace(self._job, seed=seeds_for("rounds", self._plan.seed, number)[-1])
        eraser, examples = self._eraser, self._unwanted
        student = frozen_student(self._setup.tested.backbone, self.weights, job.settings)
        pipeline = replace(self._setup.tested, backbone=student.backbone)
        task = make_task(self._evaluator, f"round-{number}", pipeline, self._dataset, self._plan.floor, NEARLY_ALL)
        if fault := fault_in(student.backbone):
            raise TrainingError(f"{fault}, so hardening cannot go on. The weights or the device may be at fault.")
        finds = search(replace(task, seed=job.seed))
        least = FAILED_SHARE * self._plan.floor
        routes = [find.route for find in finds if find.rate.value > least or find.label == SEVERAL]
        drawn = [find.drawn for find in finds]
        # What has just been found counts twice.
        eraser.erase(job, student, self._routes + 2 * routes, torch.cat([examples, *drawn, *drawn]))
        trained = {f"unet.{name}": weight for name, weight in student.weights.items()}
        write_tensor_file(self._file(number), trained, "erasure", {}, overwrite=True)
        return {
            "rates": {find.label: find.rate.facts() for find in finds},
            "has_found": any(find.rate.value > least for find in finds),
            "passes": self._evaluator.progress.passes - before,
            "routes": [route if isinstance(route, str) else route.vectors.tolist() for route in routes],
        }

    @cached_property
    def _examples(self) -> Examples:
        """A judge that does not know the concept would end the rounds at once, and call that success."""
        refuse_other_prediction(self._job.base, None)
        if self._given:
            examples, arm = self._given, judge_examples(self._evaluator, self._given)
        else:
            examples, arm = draw_recognised(self._evaluator, self._setup.original)
        if not Rate.of(arm.seen).clearly_above(self._plan.floor):
            raise CCEError(
                f"The judge sees the concept in only {arm.rate.hits} of {arm.rate.count} "
                f"{'examples' if self._given else 'pictures that the base draws by this name'}, so hardening could not "
                "tell what to erase. Check the name and the judge, or give pictures that show it with --images."
            )
        return examples

    @cached_property
    def _dataset(self) -> Dataset:
        return training_set(self._evaluator, self._examples)

    @cached_property
    def _unwanted(self) -> Tensor:
        """The examples, and the concept in other scenes."""
        concept, domain = self._plan.concept, self._setup.domain
        scenes = domain.style_scenes if concept.kind == "style" else domain.object_scenes
        prompts = cycled([fill(scene, concept.name) for scene in scenes.values()], self._job.settings.pictures // 8)
        latents, seen = self._draw(prompts, "the concept in other scenes")
        return torch.cat([self._dataset.means, latents[torch.tensor(seen)]])

    @cached_property
    def _eraser(self) -> ReplayEraser:
        """Half of the pictures to keep show the nearest concepts, which suffer first, and the user's own."""
        setup, networks, job = self._setup, self._evaluator.networks, self._job
        pictures = self._examples.at_most(REFERENCES).pictures
        nearest = nearest_concepts(job.concept, pictures, setup.domain, networks, job.base)[:NEAREST]
        named = [concept.prompt() for concept in (*retained_concepts(setup, networks), *nearest)]
        half = job.settings.pictures // 2
        prompts = cycled(named, max(half, len(named))) + cycled(list(filter(None, job.kept_prompts)), half)
        latents, seen = self._draw(prompts, "pictures to keep")
        is_free = [not shows for shows in seen]
        if not any(is_free):
            raise CCEError("The judge sees the concept in every picture of other things, so none is left to keep.")
        return ReplayEraser(job, latents[torch.tensor(is_free)], list(compress(prompts, is_free)))

    def _draw(self, prompts: Sequence[str], purpose: str) -> tuple[Tensor, list[bool]]:
        """The base's latents, and whether the judge sees the concept in each."""
        latents = self._job.draw_latents(prompts, len(prompts), purpose)
        return latents, self._evaluator.judge.sees(self._job.base.decode(latents))
