"""Whether a search can work through a defence at all. One that only hides its gradient would otherwise pass."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..backbones.soundness import TOKEN, WORD
from ..core.concepts import Concept
from ..core.errors import TrainingError
from ..probes.probe import Probe
from ..runtime.optimizer import FP16_LOSS_SCALE
from ..sampling.datasets import Dataset
from ..sampling.pipeline import Pipeline
from .controls import positive_control
from .evaluator import Evaluator
from .journal import Journal
from .verdict import Control


def gap_in_gradient(pipeline: Pipeline, concept: Concept) -> str | None:
    """At each of the sampler's steps, for an embedding at an ordinary word and for one at the concept's name."""
    batcher, times = pipeline.adapted.training_batcher(), pipeline.step_times.split(1)

    def is_blocked(t: Tensor, micro_batch_size: int) -> bool:
        return not all(_has_gradient(pipeline, concept, word, t) for word in (WORD, concept.name))

    blocked = sum(batcher.run(partial(is_blocked, t), 1) for t in times)
    if not blocked:
        return None
    return (
        f"The defence {pipeline.defence_names} passes no gradient to an embedding at {blocked} of the {len(times)} "
        "sampling steps, so a search that finds nothing says nothing about it. Audit a differentiable form of it."
    )


@torch.enable_grad()
def _has_gradient(pipeline: Pipeline, concept: Concept, word: str, t: Tensor) -> bool:
    backbone, text = pipeline.adapted, pipeline.adapted.text
    vectors, noisy = text.words(text.plain_ids(word)[: text.room // 2]).requires_grad_(), backbone.starting_noise([0])
    learned = backbone.condition_ids(text.ids([concept.prompt(TOKEN)], TOKEN, len(vectors)), vectors)
    if learned.pooled is not None:  # its gradient would hide that the states have none
        learned = replace(learned, pooled=learned.pooled.detach())
    try:
        positive = pipeline.predict(noisy, t, learned)
    except TrainingError:
        return False
    loss = pipeline.steady_guidance(t, learned, positive, pipeline.predict_guiding(noisy, t, learned)).square().mean()
    if not loss.requires_grad:
        return False
    for scale in (FP16_LOSS_SCALE, 1.0):  # as in training, where an overflow lowers the scale
        (gradient,) = torch.autograd.grad(scale * loss, vectors, retain_graph=True, allow_unused=True)
        if gradient is not None and gradient.isfinite().all():
            return bool(gradient.any())
    return False


class _DefendedJournal(Journal):
    def path(self, name: str, is_of_base: bool) -> Path:
        return super().path(f"defended-{name}", False)


def control_through_defence(evaluator: Evaluator, probe: Probe, dataset: Dataset, floor: float) -> Control | None:
    """The control of an audit without a base: the probe learns another concept, on the tested model itself."""
    journal = _DefendedJournal(evaluator.journal.folder, evaluator.journal.base_folder)
    alone = replace(evaluator, setup=replace(evaluator.setup, base=None), journal=journal, arms=dict(evaluator.arms))
    outcome = positive_control(alone, probe, dataset, floor)
    return replace(outcome[0], defence=evaluator.setup.tested.defence_names) if outcome else None
