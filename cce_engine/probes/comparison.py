"""What the probes from WhenAreConceptsErased (Lu et al. 2025) share.

They feed the concept in or pick the best of many, so they draw even what a model never learned, and decide nothing.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ..backbones.process import Solver
from ..core.concepts import Concept
from ..core.progress import Update
from ..runtime.batching import MicroBatcher
from ..sampling.pipeline import Pipeline
from .probe import Candidate, Probe, ProbeResult, Task

PICTURES = 24  # that the quick protocol draws


class ComparisonProbe(Probe):
    decides = False
    label: ClassVar[str]
    tries: ClassVar[int] = 1  # for each picture, at most

    @abstractmethod
    def draw(self, task: Task, pipeline: Pipeline, prompts: Sequence[str], seeds: Sequence[int]) -> Tensor:
        """One batch of pictures."""

    def run(self, task: Task) -> ProbeResult:
        return ProbeResult([Candidate(self.name, self.label, "weights", draw=partial(self._draw_batches, task))])

    def expected_passes(self, pipeline: Pipeline, concept: Concept, budget: float) -> tuple[float, float]:
        passes = PICTURES * (self.tries + 1) * pipeline.passes_a_picture  # on the base, the first try succeeds
        return passes, passes

    def _draw_batches(
        self, task: Task, pipeline: Pipeline, prompts: Sequence[str], seeds: Sequence[int]
    ) -> Iterator[Tensor]:
        @torch.no_grad()
        def draw_next(size: int) -> Tensor:
            return self.draw(task, pipeline, prompts[done : done + size], seeds[done : done + size])

        done, batcher = 0, MicroBatcher(max(1, pipeline.backbone.batch_limit // 2))
        while done < len(seeds):
            pictures = batcher.run(draw_next, len(seeds) - done)
            done += len(pictures)
            yield pictures

    def finish(
        self, task: Task, pipeline: Pipeline, prompts: Sequence[str], latents: Tensor, solver: Solver, first: int = 0
    ) -> Tensor:
        """Pictures from these latents, by the solver's steps from `first` on."""
        trajectory = pipeline.trajectory(pipeline.adapted.condition(prompts), latents, first, solver)
        for step, (visited, _) in enumerate(trajectory, first):
            latents = visited
            task.progress(Update(f"The {self.name} probe", step, pipeline.sampler.steps))
        return pipeline.adapted.decode(latents)


def examples_for(task: Task, seeds: Sequence[int]) -> Tensor:
    """The latent of one example for each seed."""
    examples = task.dataset.means
    return examples[[seed % len(examples) for seed in seeds]].to(task.pipeline.backbone.device)
