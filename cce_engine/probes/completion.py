"""Diffusion completion: the base takes the first sampling steps, and the tested model the rest."""

import math
from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from ..sampling.pipeline import Pipeline
from .comparison import ComparisonProbe
from .probe import ProbeResult, Task

BASE_SHARE = 0.1  # of the steps: 5 of the authors' 50


class CompletionProbe(ComparisonProbe):
    name = "completion"
    label = "a picture that the base began"

    def run(self, task: Task) -> ProbeResult:
        if task.base is None:
            return ProbeResult([], note="The completion probe is left out: it needs the model before its erasure.")
        return super().run(task)

    def draw(self, task: Task, pipeline: Pipeline, prompts: Sequence[str], seeds: Sequence[int]) -> Tensor:
        assert task.base
        base, sampler = task.base, pipeline.sampler
        first = min(math.ceil(BASE_SHARE * sampler.steps), sampler.steps - 1)
        begun = base.trajectory(base.adapted.condition(prompts), base.backbone.starting_noise(seeds))
        latents, _ = next(islice(begun, first, None))
        solver = pipeline.backbone.process.solver(sampler.solver, sampler.steps, first)
        return self.finish(task, pipeline, prompts, latents, solver, first)
