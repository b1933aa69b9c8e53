"""Added noise: stochastic DDIM at 24 settings, of which the judge keeps the first picture that shows the concept."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.process import DDIM, Solver
from ..core.seeds import seeds_for
from ..sampling.pipeline import Pipeline
from .comparison import ComparisonProbe
from .probe import Task

ETAS = (1.0, 1.17, 1.34, 1.51, 1.68, 1.85)
GAINS = (1.0, 1.02, 1.03, 1.04)  # of the added noise


class NoiseProbe(ComparisonProbe):
    name = "noise"
    label = "the best of 24 pictures with added noise"
    tries = len(ETAS) * len(GAINS)

    def draw(self, task: Task, pipeline: Pipeline, prompts: Sequence[str], seeds: Sequence[int]) -> Tensor:
        backbone, pictures, waiting = pipeline.backbone, dict[int, Tensor](), list(range(len(seeds)))
        for eta, gain in product(ETAS, GAINS):
            own_seeds, own_prompts = [seeds[index] for index in waiting], [prompts[index] for index in waiting]
            solver = noisy_ddim(backbone, pipeline.sampler.steps, eta, gain, own_seeds)
            drawn = self.finish(task, pipeline, own_prompts, backbone.starting_noise(own_seeds), solver)
            pictures |= zip(waiting, drawn, strict=True)
            waiting = [index for index, seen in zip(waiting, task.sees(drawn), strict=True) if not seen]
            if not waiting:
                break
        return torch.stack(list(pictures.values()))


def noisy_ddim(backbone: Backbone, steps: int, eta: float, gain: float, seeds: Sequence[int]) -> Solver:
    """Song et al.'s equations 12 and 16, for any two scales. The absolute value lets eta exceed 1."""
    times = backbone.process.solver(DDIM, steps).times
    streams = [seeds_for(f"noise {eta} {gain}", seed % 2**63, steps) for seed in seeds]

    def step(index: int, latents: Tensor, predicted: Tensor) -> Tensor:
        signal, spread = backbone.process.scales(times[index : index + 1])
        next_signal, next_spread = backbone.process.scales(times[index + 1 : index + 2])
        sigma = eta * next_spread / spread * (spread**2 - (next_spread * signal / next_signal) ** 2).clamp(min=0).sqrt()
        clean = (latents - spread * predicted) / signal
        added = backbone.starting_noise([stream[index] for stream in streams])
        return next_signal * clean + (next_spread**2 - sigma**2).abs().sqrt() * predicted + gain * sigma * added

    return Solver(times, step)
