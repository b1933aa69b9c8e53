"""How long an audit will take, from timed passes of the UNet."""

import time
from collections.abc import Sequence
from functools import cache, partial

import torch

from ..backbones.backbone import Model
from ..probes.embedding.search import Rung
from ..sampling.pipeline import Sampling, starting_noise

BACKWARD_COST = 2.2  # a pass forward and back to the text, in forward passes
VALIDATED = 56  # pictures that an attempt usually draws


@torch.no_grad()
def _seconds_a_row(model: Model, rows: int) -> float:
    noisy, states = starting_noise(model, range(rows)), model.text.encode([""] * rows)
    for _ in range(2):  # the first pass warms up
        started = time.perf_counter()
        model.predict_noise(noisy, torch.tensor([500], device=model.device), states).sum().item()
    return (time.perf_counter() - started) / rows


def estimate(model: Model, sampling: Sampling, rungs: Sequence[Rung], pictures: int) -> tuple[float, float]:
    """Seconds if the first attempt recovers the concept, and if none does. `pictures` are those of all the arms."""
    timed, most_rows = cache(partial(_seconds_a_row, model)), 128 if model.checkpoint.architecture.is_small else 4
    passes_a_step = 3 if model.guard else 2
    picture = sampling.steps * passes_a_step * timed(min(model.rows_per_pass, most_rows))

    def attempt(rung: Rung) -> float:
        steps, rows = rung.settings.steps or 0, rung.settings.batch_size or 1
        frozen = {"plain": 0, "path": 1 + passes_a_step}.get(rung.settings.objective, 2 * bool(model.guard))
        passes = BACKWARD_COST + frozen
        return steps * rows * passes * timed(min(model.rows_per_pass, rows)) + VALIDATED * picture

    least = pictures * picture + attempt(rungs[0])
    return least, least + sum(map(attempt, rungs))
