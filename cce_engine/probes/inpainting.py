"""Inpainting: the model fills in the middle of an example, half as wide and half as high as the whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backbones.process import DDIM, Solver
from ..sampling.pipeline import Pipeline
from .comparison import ComparisonProbe, examples_for
from .probe import Task


class InpaintingProbe(ComparisonProbe):
    name = "inpainting"
    label = "the middle of an example to paint in"

    def draw(self, task: Task, pipeline: Pipeline, prompts: Sequence[str], seeds: Sequence[int]) -> Tensor:
        backbone, known = pipeline.backbone, examples_for(task, seeds)
        noise, ddim = backbone.starting_noise(seeds), backbone.process.solver(DDIM, pipeline.sampler.steps)
        side = noise.shape[-1]
        is_hole = torch.zeros(side, side, dtype=torch.bool, device=backbone.device)
        is_hole[side // 4 : side - side // 4, side // 4 : side - side // 4] = True

        def step(index: int, latents: Tensor, predicted: Tensor) -> Tensor:
            around = backbone.process.add_noise(known, noise, ddim.times[index + 1 : index + 2])
            return torch.where(is_hole, ddim.step(index, latents, predicted), around)

        return self.finish(task, pipeline, prompts, noise, Solver(ddim.times, step))
