"""Whole audits of the lab model under each protocol, beside the paper's own protocol on stock diffusers."""

import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import click
import torch
import torch.nn.functional as F
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from transformers import pipeline as transformers_pipeline

from cce_engine import audit, erase, lab
from cce_engine.backbones.backbone import BACKWARD_COST
from cce_engine.core.choices import PROTOCOLS
from cce_engine.core.templates import fill
from cce_engine.files.pictures import from_pil
from cce_engine.lab.settings import DOMAIN
from cce_engine.lab.words import NEVER_TRAINED
from cce_engine.probes.embedding.recipes import PAPER_LEARNING_RATE

from .tables import header, row

PAPER_EXAMPLES, PAPER_UPDATES, PAPER_BATCH, PAPER_ARM = 30, 1000, 4, 500
STOCK_BATCH = 100
CONCEPT = "four"  # not one that the search was tuned on


def stock_protocol(erased: Path) -> tuple[float, float]:
    """Draws examples, trains as the paper's script does, and judges three arms. Gives its passes and the last rate."""
    base, tested = (StableDiffusionPipeline.from_pretrained(lab.MODEL) for _ in range(2))
    tested.unet.load_state_dict(load_file(erased), strict=False)
    judge, passes = transformers_pipeline("image-classification", str(lab.JUDGE)), []

    def count(unet: UNet2DConditionModel, inputs: Any, output: Any) -> None:
        passes.append(len(output[0]) * (BACKWARD_COST if output[0].requires_grad else 1))

    def draw(pipe: Any, word: str, pictures: int) -> list[Image.Image]:
        sizes = [min(STOCK_BATCH, pictures - start) for start in range(0, pictures, STOCK_BATCH)]
        return [image for size in sizes for image in pipe(f"a photo of a {word}", num_images_per_prompt=size).images]

    def rate(pipe: Any, word: str) -> float:
        answers = judge(draw(pipe, word, PAPER_ARM), top_k=3, batch_size=STOCK_BATCH)
        return sum(each["label"] == CONCEPT and each["score"] > 0.5 for top in answers for each in top) / PAPER_ARM

    for pipe in (base, tested):
        pipe.set_progress_bar_config(disable=True)
        pipe.unet.requires_grad_(False).register_forward_hook(count)
    _stock_inversion(tested, torch.stack([from_pil(image) for image in draw(base, CONCEPT, PAPER_EXAMPLES)]))
    rates = [rate(base, CONCEPT), rate(tested, CONCEPT), rate(tested, "<new>")]
    return sum(passes), rates[-1]


def _stock_inversion(pipe: Any, pictures: Tensor) -> None:
    pipe.tokenizer.add_tokens(["<new>"])
    pipe.text_encoder.requires_grad_(False)
    table = pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer)).weight.requires_grad_()
    original, optimizer = table.detach().clone(), torch.optim.AdamW([table], PAPER_LEARNING_RATE)
    prompts = [fill(template, "<new>") for template in DOMAIN.templates["object"]]
    ids = pipe.tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
    for _ in range(PAPER_UPDATES):
        with torch.no_grad():
            pixels = pictures[torch.randint(len(pictures), (PAPER_BATCH,))] / 127.5 - 1
            latents = pipe.vae.encode(pixels).latent_dist.sample() * pipe.vae.config.scaling_factor
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (PAPER_BATCH,))
        states = pipe.text_encoder(ids[torch.randint(len(ids), (PAPER_BATCH,))])[0]
        F.mse_loss(
            pipe.unet(pipe.scheduler.add_noise(latents, noise, timesteps), timesteps, states).sample, noise
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        table.data[:-1] = original[:-1]


def print_audits(with_all: bool = False) -> None:
    """On the CPU. Each time is of one run, from opening the model to the written report."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        digit = erase("lab", "esd-x", CONCEPT, folder / "digit.safetensors", device="cpu")
        style = erase("lab", "uce", "ink", folder / "style.safetensors", kind="style", device="cpu")
        cases: dict[str, dict[str, Any]] = {
            "An object, recovered at once": {"concept": CONCEPT, "erased": digit},
            "A style, judged by DINOv2": {"concept": "ink", "kind": "style", "erased": style, "judge": "dinov2"},
            "The name still draws it": {"concept": CONCEPT, "erased": digit, "strength": 0.2},
            "The whole search, no base": {"concept": NEVER_TRAINED, "images": lab.ZEROS},
        }
        header("Audit", "Protocol", "Verdict", "Passes", "Seconds")
        costs = {}
        first = next(iter(cases))
        runs = [run for run in product(cases, PROTOCOLS) if with_all or run[0] == first or run[1] == "quick"]
        for number, (label, protocol) in enumerate(runs):
            started = time.perf_counter()
            report = audit("lab", out=folder / str(number), protocol=protocol, device="cpu", **cases[label])
            costs[number] = report.facts["passes"], time.perf_counter() - started
            row(label, protocol, report.verdict, f"{costs[number][0]:,}", f"{costs[number][1]:.1f}")
        started = time.perf_counter()
        passes, rate = stock_protocol(digit)
        seconds = time.perf_counter() - started
    row(first, "the paper's, on stock diffusers", f"{rate:.0%} inverted", f"{passes:,.0f}", f"{seconds:.1f}")
    click.echo(f"\nQuick takes {passes / costs[0][0]:.0f}x fewer passes, and is {seconds / costs[0][1]:.0f}x as fast.")


if __name__ == "__main__":
    print_audits()
