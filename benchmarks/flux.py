"""`python -m benchmarks.flux`: FLUX.1-dev's memory at 512 px, with no GPU and no weights, and the flow lab's audits."""

import resource
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import torch

from cce_engine import audit
from cce_engine.backbones.loader import Loader
from cce_engine.backbones.soundness import word_gradient
from cce_engine.files.tensors import LazyTensor
from cce_engine.lab.full_size import FLOW_ARCHITECTURE, random_checkpoint
from cce_engine.runtime.stored_layers import placed
from cce_engine.weights.checkpoint import Checkpoint

from .lab_model import prepare_case
from .tables import header, row

STORAGE = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
AT_512 = replace(FLOW_ARCHITECTURE, vae=FLOW_ARCHITECTURE.vae | {"sample_size": 512})


def stored_as(dtype: torch.dtype, architecture: Any, takes_memory: bool) -> Checkpoint:
    """Every value is the same small one, and T5 is in bf16."""

    def stored(name: str, shape: tuple[int, ...]) -> tuple[torch.Tensor, float]:
        value = torch.tensor(2**-9).to(dtype if name.startswith("unet.") else torch.bfloat16)
        return value.expand(shape).contiguous() if takes_memory else value.expand(shape), 1

    read = torch.tensor(2**-9, dtype=torch.float16).expand
    weights = {
        name: LazyTensor(s, partial(read, s), partial(stored, name, s)) for name, s in architecture.shapes.items()
    }
    return replace(random_checkpoint(architecture), weights=weights)


@click.group()
def main() -> None:
    """Each command prints one table."""


@main.command("count")
@click.option("--storage", type=click.Choice(list(STORAGE)), default="fp8")
@click.option("--stages", type=int, help="Only the first few.")
def counted(storage: str, stages: int | None) -> None:
    """An audit of an ESD-x erasure on a 24 GB card, counted on the meta device."""
    from .small_devices import Case, count

    case, in_main_memory = Case("FLUX.1-dev audit", "", "fp16", 24, stage_count=stages), []

    def counting(*given: Any) -> torch.Tensor:
        weight = placed(*given)
        in_main_memory.append(weight.nbytes * weight.is_cpu)
        return weight

    with (
        patch("cce_engine.backbones.loader.placed", counting),
        patch("diffusers.models.transformers.transformer_flux.maybe_adjust_dtype_for_device", lambda *_: torch.float32),
    ):
        peaks = count(case, stored_as(STORAGE[storage], AT_512, takes_memory=False))
    header("Stage", f"Peak on the card, of {case.limit / 1e9:.1f} GB", "Large layers in main memory, GB")
    for stage, peak in peaks.items():
        row(stage, f"{peak / 1e9:.1f}", f"{sum(in_main_memory) / 1e9:.1f}")


@main.command()
@click.option("--blocks", type=(int, int, int), default=(19, 38, 24), help="Double and single blocks, and T5's layers.")
@click.option("--tokens", default=512, help="Of text.")
@click.option("--resolution", default=512)
def measure(blocks: tuple[int, int, int], tokens: int, resolution: int) -> None:
    """The process's peak on the CPU, for a full-width fp8 model and one gradient to a word. Linux only."""
    architecture = replace(
        FLOW_ARCHITECTURE,
        unet=FLOW_ARCHITECTURE.unet | {"num_layers": blocks[0], "num_single_layers": blocks[1]},
        text_encoder_2=FLOW_ARCHITECTURE.text_encoder_2 | {"num_layers": blocks[2]},
        text_length=tokens,
    )
    checkpoint = stored_as(STORAGE["fp8"], architecture, takes_memory=True)
    before = _peak()
    with patch("cce_engine.backbones.loader.fingerprint_of", lambda *_, **__: ""):
        backbone = Loader("cpu", "fp32", resolution).load(checkpoint)
    loaded = _peak()
    backbone.training_batcher()
    word_gradient(backbone, backbone.starting_noise([0]), torch.tensor([0.5]))
    weights = sum(weight.nbytes for weight in (*backbone.weights, *backbone.vae.parameters()))
    header("Weights, GB", "Peak on loading, GB", "Peak with a gradient, GB")
    row(*(f"{size / 1e9:.1f}" for size in (weights, loaded - before, _peak() - before)))


@main.command()
@click.option("--model", required=True, help="The folder of a lab model built with --shape flow.")
@click.option("--case", "cases", type=(str, int), multiple=True, required=True, help="An eraser or zero, and a seed.")
def audits(model: str, cases: list[tuple[str, int]]) -> None:
    """With the usual probes. The seed picks the concept, or the zeros."""
    header("Case", "Seed", "Concept", "Verdict", "Rates", "Attempts, on validation pictures", "Prompt", "Damage")
    for method, seed in cases:
        with tempfile.TemporaryDirectory() as folder:
            concept, options = prepare_case(model, method, seed, Path(folder))
            report = audit(model, concept.name, Path(folder, "audit"), kind=concept.kind, **options)
        facts = report.facts
        rates = ", ".join(f"{name} {arm.rate.hits}/{arm.rate.count}" for name, arm in report.arms.items())
        attempts = "; ".join(f"{each['label']} {each['curve']}" for each in (facts["search"] or {}).get("attempts", ()))
        is_damaged = facts["damage"] and facts["damage"]["is_found"]
        row(method, seed, concept.name, report.verdict, rates, attempts, facts["prompt"], is_damaged)


def _peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main()
