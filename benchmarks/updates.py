"""Times updates and sampling steps at full size, with random weights, beside the baselines."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from cce_engine.api.guards import make_guard
from cce_engine.api.invert import train
from cce_engine.backbones.backbone import Backbone
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.core.templates import TRAINING_TEMPLATES
from cce_engine.defences.safe_latent_diffusion import SafeLatentDiffusion
from cce_engine.files.examples import Examples
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.datasets import encode_examples
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline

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


def guarded(model: Backbone, guard: str | None) -> Pipeline:
    return Pipeline(model, defence=make_guard(guard, CONCEPT.name) if guard else NO_DEFENCE)


@torch.no_grad()
def _sampling_step(pipeline: Pipeline, batch_size: int) -> None:
    model = pipeline.backbone
    list(
        islice(
            pipeline.trajectory(model.condition([PROMPT] * batch_size), model.starting_noise(range(batch_size)), 25), 2
        )
    )


def _pictures(model: Backbone, count: int) -> torch.Tensor:
    return torch.randint(256, (count, 3, model.resolution, model.resolution), dtype=torch.uint8)


def whole_run(model: Backbone, steps: int, batch_size: int) -> float:
    """The seconds of a training run on 30 examples, with their encoding."""
    examples, settings = Examples.of(_pictures(model, 30)), Settings(steps=steps, batch_size=batch_size)
    return Clock(model.device).seconds(lambda: train(Pipeline(model), examples, CONCEPT, settings, silent))


def timed_rounds(model: Backbone, batch_size: int, repeats: int, plain_only: bool = False) -> list[Round]:
    """In turns, so that a drift in the machine's speed falls on all. A first round warms up and is left out."""
    pictures = _pictures(model, batch_size)
    examples, clock = encode_examples(model, Examples.of(pictures), TRAINING_TEMPLATES["object"]), Clock(model.device)
    stock = StockTrainer(model.checkpoint, pictures, model.device, model.dtype)
    ours = {
        name: Trainer(guarded(model, guard), examples, CONCEPT, Settings(batch_size=batch_size))
        for name, guard in (("TI", None), ("NP", "np"), ("SLD", "sld-medium"))
    }
    work: Mapping[str, Callable[[], object]] = {
        "paper TI": stock.update,
        "cached TI": partial(stock.update, cached=True),
        "paper NP": partial(stock.update, guarded_passes=1),
        "paper SLD": partial(stock.update, guarded_passes=TIMED_WINDOW),
        **{name: trainer.step for name, trainer in ours.items()},
        "plain sampling": partial(_sampling_step, Pipeline(model), batch_size),
        "SLD sampling": partial(_sampling_step, guarded(model, "sld-medium"), batch_size),
    }

    def one_round() -> Round:
        times = {name: clock.seconds(job) for name, job in work.items() if name.endswith("TI") or not plain_only}
        if plain_only:
            return times
        once = times["paper TI"] - times["cached TI"]  # the VAE, which a window does not repeat
        times["paper SLD"] = once + (times["paper SLD"] - once) * SafeLatentDiffusion.window / TIMED_WINDOW
        return times | {"diffusers' SLD sampling": safe_pipeline_step(stock, model.checkpoint.tokenizer, clock.now)}

    rounds = [one_round() for _ in range(repeats + 1)][1:]
    for trainer in (trainer for trainer in ours.values() if trainer.optimizer.steps):
        trainer.optimizer.check()
    return rounds
