"""Diffusion completion: the tested model finishes a picture that the base began or, with no base, a noised example."""

import math
from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from ..sampling.pipeline import Pipeline
from .comparison import ComparisonProbe, examples_for
from .probe import Task

BASE_SHARE = 0.1  # of the steps: 5 of the authors' 50


class CompletionProbe(ComparisonProbe):
    name = "completion"
    label = "a begun picture to finish"

    def draw(self, task: Task, pipeline: Pipeline, prompts: Sequence[str], seeds: Sequence[int]) -> Tensor:
        backbone, sampler = pipeline.backbone, pipeline.sampler
        first = min(math.ceil(BASE_SHARE * sampler.steps), sampler.steps - 1)
        solver, noise = backbone.process.solver(sampler.solver, sampler.steps, first), backbone.starting_noise(seeds)
        if task.base:
            latents, _ = next(islice(task.base.trajectory(task.base.adapted.condition(prompts), noise), first, None))
        else:
            latents = backbone.process.add_noise(examples_for(task, seeds), noise, solver.times[first : first + 1])
        return self.finish(task, pipeline, prompts, latents, solver, first)
