"""Times one update at Stable Diffusion 1.x's size, with random weights, beside both baselines."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import click
import torch

from cce_engine.concepts import Concept
from cce_engine.devices import dtype_name
from cce_engine.examples import Examples
from cce_engine.inversion.batches import encode_examples
from cce_engine.inversion.recipes import Settings
from cce_engine.inversion.trainer import Trainer
from cce_engine.lab.full_size import random_checkpoint
from cce_engine.models.model import Builder

from .baselines import StockTrainer
from .hardware import describe


def timed(update: Callable[[], None], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait()
    started = time.perf_counter()
    update()
    wait()
    return time.perf_counter() - started


@click.command()
@click.option("--device", default="auto")
@click.option("--dtype", default="auto")
@click.option("--resolution", default=512)
@click.option("--batch-size", default=1)
@click.option("--repeats", default=5)
def main(device: str, dtype: str, resolution: int, batch_size: int, repeats: int) -> None:
    checkpoint = random_checkpoint()
    model = Builder(device, dtype, resolution).build(checkpoint)
    pictures = torch.randint(256, (batch_size, 3, resolution, resolution), dtype=torch.uint8)
    ours = Trainer(
        model, encode_examples(model, Examples.of(pictures)), Concept("church"), Settings(batch_size=batch_size)
    )
    stock = StockTrainer(checkpoint, pictures, model.device, model.dtype)
    updates: dict[str, Callable[[], None]] = {
        "paper": partial(stock.update, cached=False),
        "cached": partial(stock.update, cached=True),
        "cce": ours.step,
    }
    # In turns, so that a drift in the machine's speed falls on all three. The first round warms up.
    rounds = [{name: timed(update, model.device) for name, update in updates.items()} for _ in range(repeats + 1)][1:]
    ours.descent.check()
    click.echo(
        f"{describe(model.device)}; {dtype_name(model.dtype)}, {resolution} px, batch {batch_size}, {repeats} rounds\n"
    )
    click.echo("| Update | Seconds, median | Over CCE's, median (range) |\n|---|---|---|")
    for name in updates:
        seconds, ratios = [times[name] for times in rounds], [times[name] / times["cce"] for times in rounds]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        click.echo(f"| {name} | {statistics.median(seconds):.2f} | {'' if name == 'cce' else spread} |")


if __name__ == "__main__":
    main()
