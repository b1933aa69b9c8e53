"""Times updates and sampling steps at full size, with random weights, beside the baselines."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from cce_engine.backbones.backbone import Model
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.defences.defence import make_guard
from cce_engine.files.examples import Examples
from cce_engine.probes.embedding.batches import encode_examples
from cce_engine.probes.embedding.objectives import WINDOW_STEPS
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.pipeline import Sampling, guarded_denoiser, starting_noise

from .baselines import PROMPT, StockTrainer, safe_pipeline_step

CONCEPT = Concept("church")
TIMED_WINDOW = 2
Round = dict[str, float]


@dataclass(frozen=True)
class Clock:
    device: torch.device

    def now(self) -> float:
        getattr(torch, self.device.type).synchronize()
        return time.perf_counter()

    def seconds(self, work: Callable[[], object]) -> float:
        started = self.now()
        work()
        return self.now() - started


def _guarded(model: Model, guard: str | None) -> Model:
    return replace(model, guard=make_guard(guard, CONCEPT.name) if guard else None)


@torch.no_grad()
def _sampling_step(model: Model, rows: int) -> None:
    denoiser = guarded_denoiser(model, model.text.encode([PROMPT] * rows), Sampling(50))
    denoiser(25, starting_noise(model, range(rows)), torch.tensor([500], device=model.device))


def _pictures(model: Model, count: int) -> torch.Tensor:
    return torch.randint(256, (count, 3, model.resolution, model.resolution), dtype=torch.uint8)


def whole_run(model: Model, steps: int, batch_size: int) -> float:
    """The seconds of a training run on 30 examples, with their encoding."""
    examples, settings = Examples.of(_pictures(model, 30)), Settings(steps=steps, batch_size=batch_size)
    return Clock(model.device).seconds(lambda: Trainer.encoding(model, examples, CONCEPT, settings, silent).run())


def timed_rounds(model: Model, batch_size: int, repeats: int) -> list[Round]:
    """In turns, so that a drift in the machine's speed falls on all. A first round warms up and is left out."""
    pictures = _pictures(model, batch_size)
    examples, clock = encode_examples(model, Examples.of(pictures)), Clock(model.device)
    stock = StockTrainer(model.checkpoint, pictures, model.device, model.dtype)
    ours = {
        name: Trainer(_guarded(model, guard), examples, CONCEPT, Settings(batch_size=batch_size))
        for name, guard in (("TI", None), ("NP", "np"), ("SLD", "sld-medium"))
    }
    work: Mapping[str, Callable[[], object]] = {
        "paper TI": stock.update,
        "cached TI": partial(stock.update, cached=True),
        "paper NP": partial(stock.update, guarded_passes=1),
        "paper SLD": partial(stock.update, guarded_passes=TIMED_WINDOW),
        **{name: trainer.step for name, trainer in ours.items()},
        "plain sampling": partial(_sampling_step, model, batch_size),
        "SLD sampling": partial(_sampling_step, _guarded(model, "sld-medium"), batch_size),
    }

    def one_round() -> Round:
        times = {name: clock.seconds(job) for name, job in work.items()}
        once = times["paper TI"] - times["cached TI"]  # the VAE, which a window does not repeat
        times["paper SLD"] = once + (times["paper SLD"] - once) * WINDOW_STEPS / TIMED_WINDOW
        return times | {"diffusers' SLD sampling": safe_pipeline_step(stock, model.checkpoint.tokenizer, clock.now)}

    rounds = [one_round() for _ in range(repeats + 1)][1:]
    for trainer in ours.values():
        trainer.descent.check()
    return rounds
