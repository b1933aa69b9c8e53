"""Ranking prompts by how well the model denoises the examples under each. One picture costs as much as 32 of these."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...backbones.conditioning import Conditioning
from ...core.progress import Update
from ...runtime.batching import MicroBatcher
from ...sampling.pipeline import Pipeline
from ..embedding.batches import Batch, Batches
from ..embedding.recipes import TUNED
from ..probe import Task

ROUNDS = (2, 6, 16)  # noised examples; after each round, a third of the prompts stay


def ranked(task: Task, prompts: Sequence[str], batches: Batches) -> list[str]:
    """The best few, best first. All prompts see the same examples and noise, so only they set the losses apart."""
    pipeline, losses = task.pipeline, dict.fromkeys(prompts, 0.0)
    batcher = MicroBatcher(pipeline.backbone.batch_limit)
    for number, count in enumerate(ROUNDS):
        staying = sorted(losses, key=losses.__getitem__)[: len(losses) // 3 + 1] if number else list(losses)
        conditioning, batch = pipeline.read(pipeline.adapted.condition(staying)), batches.draw(count, TUNED)
        losses = {prompt: losses[prompt] for prompt in staying}
        for index in range(count):
            errors = batcher.run(partial(_errors, pipeline, batch[index : index + 1], conditioning), len(staying))
            losses = {prompt: losses[prompt] + error for prompt, error in zip(staying, errors.tolist(), strict=True)}
            task.progress(Update("Ranking words", sum(ROUNDS[:number]) + index + 1, sum(ROUNDS)))
    return sorted(losses, key=losses.__getitem__)


@torch.no_grad()
def _errors(pipeline: Pipeline, example: Batch, conditioning: Conditioning, micro_batch_size: int) -> Tensor:
    noisy, errors = pipeline.backbone.process.add_noise(example.latents, example.noise, example.t), []
    for start in range(0, len(conditioning), micro_batch_size):
        part = conditioning[start : start + micro_batch_size]
        predicted = pipeline.predict(noisy.expand(len(part), -1, -1, -1), example.t, part)
        errors.append((predicted - example.noise).square().mean((1, 2, 3)) * example.weights)
    return torch.cat(errors)
