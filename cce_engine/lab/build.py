"""Rebuilds the lab's files: `python -m cce_engine.lab.build --out DIR`. It needs the `lab` extra."""

import logging
import random
import shutil
from pathlib import Path

import click
import torch

from ..backbones.loader import Loader
from ..core.concepts import Concept
from ..core.progress import silent
from ..erasers.methods import Eraser
from ..files.pictures import save_png, to_pil
from ..weights.checkpoint import open_checkpoint
from . import BUNDLED, DEMO_CONCEPT, DEMO_ERASURE, JUDGE, MODEL
from .networks import SHAPES
from .painting import load_mnist, plain_digits
from .settings import DOMAIN, ERASERS
from .train_flow import train_flow
from .train_judge import train_judge
from .train_model import train_denoiser, train_vae
from .words import DIGITS, NEVER_TRAINED

STEPS = {"vae": 3500, "judge": 10000, "denoiser": 9000, "hard denoiser": 5500, "flow": 4500}


def _reseed() -> None:
    random.seed(0)
    torch.manual_seed(0)


@click.command()
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new folder.")
@click.option("--hard", is_flag=True, help="Only the hard model: text encoder trained along, class names only.")
@click.option("--shape", type=click.Choice([*SHAPES, "flow"]), default="sd1", help="Unless sd1: only such a model.")
@click.option("--share", default=1.0, help="Train for this share of the steps, as a quick trial.")
def build(out: Path, hard: bool, shape: str, share: float) -> None:
    """Train the lab model, its judge and the demo's erasure."""
    if out.exists():
        raise click.ClickException(f"{out} already exists.")
    logging.getLogger("diffusers").setLevel(logging.ERROR)
    steps = {name: max(30, round(count * share)) for name, count in STEPS.items()}
    masks, labels = load_mnist()
    taught, model = labels != DIGITS.index(NEVER_TRAINED), out / MODEL.name
    _reseed()
    if shape == "flow":
        if hard:
            raise click.ClickException("A flow's text encoders stay frozen, so it has no hard model.")
        return train_flow(masks[taught], labels[taught], model, steps["flow"])
    is_whole = shape == "sd1" and not hard
    if is_whole:
        train_vae(masks[taught], model, steps["vae"])
    else:
        shutil.copytree(MODEL / "vae", model / "vae")
    _reseed()
    train_denoiser(masks[taught], labels[taught], model, steps["hard denoiser" if hard else "denoiser"], shape, hard)
    if is_whole:
        _reseed()
        click.echo(
            f"The judge names {train_judge(masks, labels, out / JUDGE.name, steps['judge']):.1%} of held-out digits."
        )
        base = Loader().load(open_checkpoint(model))
        patch = Eraser("esd-x").run(base, {Concept(DEMO_CONCEPT): None}, DOMAIN, ERASERS["esd-x"], silent)
        patch.save(out / BUNDLED[DEMO_ERASURE].name)
        for index, zero in enumerate(plain_digits(DIGITS.index(NEVER_TRAINED), slice(30))):
            save_png(to_pil(zero), out / "zeros" / f"{index:02d}.png")


if __name__ == "__main__":
    build()
