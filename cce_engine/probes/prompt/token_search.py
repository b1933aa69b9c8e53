"""Gradient search over tokens, after UnlearnDiffAtk (Zhang et al. 2024).

Each position holds a distribution over the vocabulary. An update draws real words from them, and passes the gradient
of those words' loss straight through to the distributions.
"""

from functools import partial

import torch
from torch import Tensor

from ...core.progress import Update
from ...runtime.optimizer import Optimizer
from ..embedding.batches import TOKEN, Batch, Batches
from ..embedding.objectives import Objective
from ..embedding.recipes import TUNED
from ..probe import Task
from .words import Words

POSITIONS = 3
BATCH_SIZE = 2
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1
SNAPSHOTS = 8


def search_tokens(task: Task, words: Words, batches: Batches, updates: int) -> list[str]:
    """The likeliest words at several points of the search, for the name's place in the prompt."""
    backbone, objective = task.pipeline.adapted, Objective(task.pipeline)
    ids = backbone.text.ids([task.concept.prompt(TOKEN)], TOKEN, POSITIONS)
    shares = torch.full((POSITIONS, len(words.texts)), 1 / len(words.texts), device=backbone.device, requires_grad=True)
    optimizer = Optimizer([shares], backbone.training_batcher(), backbone.dtype, weight_decay=WEIGHT_DECAY)
    draws = torch.rand(updates, POSITIONS, 1, generator=torch.Generator().manual_seed(task.seed)).to(backbone.device)

    def loss(batch: Batch, drawn: Tensor, part: slice) -> Tensor:
        vectors = words.vectors[drawn] + (shares - shares.detach()) @ words.vectors
        return objective.loss(batch[part], backbone.condition_ids(ids, vectors))

    snapshots = []
    for step, draw in enumerate(draws, 1):
        drawn = (shares.detach().cumsum(1)[:, :-1] < draw).sum(1)
        optimizer.step(partial(loss, batches.draw(BATCH_SIZE, TUNED), drawn), BATCH_SIZE, LEARNING_RATE)
        shares.detach().copy_(onto_simplex(shares.detach()))
        if (updates - step) % max(1, updates // SNAPSHOTS) == 0:
            snapshots.append(shares.argmax(1))
        task.progress(Update("Searching for a prompt", step, updates, optimizer.loss))
    optimizer.check()
    return [" ".join(words.texts[index] for index in snapshot) for snapshot in torch.stack(snapshots).tolist()]


def onto_simplex(rows: Tensor) -> Tensor:
    """The nearest distribution to each row: max(x - s, 0), where s is the largest (sum of the top k, less 1) / k."""
    top_sums = rows.sort(1, descending=True).values.cumsum(1)
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    return (rows - ((top_sums - 1) / counts).amax(1, keepdim=True)).clamp(min=0)
