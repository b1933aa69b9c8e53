"""Peak memory at full size, with random weights. Each job has its own process. Linux only."""

import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

from cce_engine import export, inspect
from cce_engine.api.invert import train
from cce_engine.api.options import TargetRun
from cce_engine.backbones.loader import Loader
from cce_engine.core.progress import silent
from cce_engine.files.examples import Examples
from cce_engine.lab.full_size import ARCHITECTURES, random_checkpoint
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.runtime.devices import pick_device
from cce_engine.runtime.precision import dtype_name
from cce_engine.weights.checkpoint import save_single_file
from cce_engine.weights.ldm import ema_name, to_ldm

from .hardware import describe
from .tables import header, row
from .updates import CONCEPT, Clock, guarded


def _gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def _measured(job: Callable[[], Any]) -> tuple[float, Any]:
    """Peak gigabytes on the GPU if the job used one, and otherwise in main memory; and the job's result."""
    before, result = _gigabytes("VmRSS"), job()
    on_gpu = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else 0
    return on_gpu or _gigabytes("VmHWM") - before, result


def alone(job: Callable[[], Any]) -> tuple[float, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, job).result()


def _update(family: str, guard: str | None, device: str, dtype: str, resolution: int | None) -> str:
    """Loads, encodes one picture and makes two updates of one picture. Says how long the second took."""
    checkpoint = random_checkpoint(ARCHITECTURES[family])
    model = Loader(device, dtype, resolution).load(checkpoint)
    examples = Examples.of(torch.randint(256, (1, 3, model.resolution, model.resolution), dtype=torch.uint8))
    trainer = train(guarded(model, guard), examples, CONCEPT, Settings(steps=1, batch_size=1), silent)
    seconds = Clock(model.device).seconds(trainer.step)
    trainer.optimizer.check()
    checkpointing = ", gradient checkpointing" if model.denoiser.is_gradient_checkpointing else ""
    return f"{model.resolution} px, {dtype_name(model.dtype)}, {seconds:.3g} s{checkpointing}"


def training_peak(guard: str | None, device: str, dtype: str, resolution: int) -> float:
    return alone(partial(_update, "sd1", guard, device, dtype, resolution))[0]


def write_files(model: Path, erased: Path) -> None:
    """An fp32 checkpoint, and the largest kind of erasure: a whole pickled checkpoint with EMA weights."""
    checkpoint = random_checkpoint()
    save_single_file(checkpoint, model, torch.float32, {}, overwrite=False)
    plain = {name: lazy.read().float() for name, lazy in to_ldm(checkpoint.weights, checkpoint.architecture).items()}
    unet = [name for name in plain if name.startswith("model.")]
    torch.save(
        {
            "state_dict": plain
            | {name: plain[name] * 1.05 for name in unet}
            | {ema_name(name): plain[name] for name in unet}
        },
        erased,
    )


def load(model: Path, erased: Path) -> None:
    TargetRun(erased=erased).open(model).load_tested(Loader("cpu", "fp32"))


@click.command()
@click.option("--device", default="auto")
@click.option("--dtype", default="auto")
def main(device: str, dtype: str) -> None:
    click.echo(describe(pick_device(device)))
    header("Family", "One update of one picture", "Peak GB, with loading and encoding")
    for family in ARCHITECTURES:
        peak, update = alone(partial(_update, family, None, device, dtype, None))
        row(family, update, f"{peak:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        model, erased = Path(folder, "model.safetensors"), Path(folder, "erased.ckpt")
        alone(partial(write_files, model, erased))
        size = model.stat().st_size / 1e9
        header(
            f"A {size:.1f} GB model, a {erased.stat().st_size / 1e9:.1f} GB erasure", "Peak GB", "Over the model's size"
        )
        jobs: dict[str, Callable[[], Any]] = {
            "inspect": partial(inspect, erased, model),
            "load in fp32": partial(load, model, erased),
            "export": partial(export, model, erased, Path(folder, "merged.safetensors")),
        }
        for label, job in jobs.items():
            peak, _ = alone(job)
            row(label, f"{peak:.1f}", f"{peak / size:.2f}x")


if __name__ == "__main__":
    main()
