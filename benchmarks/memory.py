"""Peak memory at Stable Diffusion 1.x's size, with random weights. Each job has its own process. Linux only."""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from cce_engine import export, inspect, invert
from cce_engine.lab.full_size import random_checkpoint
from cce_engine.models.checkpoint import save_single_file
from cce_engine.models.ldm import ema_name, to_ldm
from cce_engine.models.model import Builder
from cce_engine.pictures import save_png
from cce_engine.subject import open_subject

from .hardware import describe


def _gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def _measured(job: Callable[[], Any]) -> tuple[float, float]:
    before, started = _gigabytes("VmRSS"), time.perf_counter()
    job()
    return _gigabytes("VmHWM") - before, time.perf_counter() - started


def alone(job: Callable[[], Any]) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, job).result()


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
    open_subject(model, erased, None).build_tested(Builder("cpu", "fp32"))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, erased = folder / "model.safetensors", folder / "erased.ckpt"
        alone(partial(write_files, model, erased))
        training: dict[str, Any] = {"images": folder / "pictures", "steps": 1, "device": "cpu", "dtype": "bf16"}
        training["images"].mkdir()
        save_png(Image.effect_noise((512, 512), 50), training["images"] / "noise.png")
        jobs: dict[str, Callable[[], Any]] = {
            "inspect": partial(inspect, erased, model),
            "load in fp32": partial(load, model, erased),
            "export": partial(export, model, erased, folder / "merged.safetensors"),
            "load in bf16, one update at 512 px": partial(
                invert, model, "church", folder / "x.safetensors", batch_size=1, **training
            ),
        }
        size = model.stat().st_size / 1e9
        print(f"{describe(torch.device('cpu'))}; model {size:.1f} GB, erasure {erased.stat().st_size / 1e9:.1f} GB\n")
        print("| Job | Peak GB beyond the imports | Over the model's size | Seconds |\n|---|---|---|---|")
        for label, job in jobs.items():
            peak, seconds = alone(job)
            print(f"| {label} | {peak:.1f} | {peak / size:.2f}x | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
