"""The same jobs through Python, the command and a real ComfyUI on the CPU, at a usual size and at ten times it."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import torch
from PIL import Image

import cce_engine
from cce_engine.auditing.plan import QUICK_SAMPLER
from cce_engine.backbones.loader import Loader
from cce_engine.core.choices import ERASURE_METHODS
from cce_engine.core.domain import GENERAL
from cce_engine.judges.classifier import Classifier
from cce_engine.lab.full_size import random_checkpoint
from cce_engine.sampling.pipeline import Pipeline
from cce_engine.weights.checkpoint import open_checkpoint, save_single_file

from .hardware import describe
from .memory import alone
from .tables import header, row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from comfy_host import Graph, Host

MODEL = "random.safetensors"
COMMAND = (sys.executable, "-m", "cce_engine")
UPDATES = 7
AUDIT_RESOLUTION = 64  # at 512, even a short audit takes two cores most of an hour


def _write_model(path: Path) -> None:
    save_single_file(random_checkpoint(), path, None, {}, overwrite=False)


def _label_of_noise(model: Path) -> str:
    """What the real judge takes the random model's pictures for. Audited for that, the model is `not-erased`."""
    backbone = Loader("cpu", "bf16", AUDIT_RESOLUTION).load(open_checkpoint(model))
    classifier = Classifier.load(GENERAL.classifier, GENERAL.classifier_name, backbone.device)
    top = classifier.logits(Pipeline(backbone, QUICK_SAMPLER).draw("", range(4))).mean(0).argmax()
    return classifier.labels[top].split(",")[0]


def _write_photos(folder: Path, count: int, size: tuple[int, int]) -> Path:
    folder.mkdir()
    bands = [Image.effect_noise((size[0] // 8, size[1] // 8), 60).resize(size) for _ in "RGB"]
    Image.merge("RGB", bands).save(folder / "0.jpg", quality=90)
    for index in range(1, count):
        (folder / f"{index}.jpg").hardlink_to(folder / "0.jpg")
    return folder


@contextmanager
def _host_with_model() -> Iterator[tuple[Any, Path]]:
    with tempfile.TemporaryDirectory() as folder, Host.booted(Path(folder)) as host:
        alone(partial(_write_model, model := host.base / "models" / "checkpoints" / MODEL))
        yield host, model


def _flags(options: dict[str, Any]) -> list[str]:
    return [
        str(value) if name in ("file", "plan") else f"--{name.replace('_', '-')}={value}"
        for name, value in options.items()
    ]


def _inverting(folder: str, **settings: Any) -> Any:
    graph = Graph()
    wires = graph.add("CCELoadErasedCheckpoint", model=MODEL, erasure="none")[:3]
    graph.invert(*wires, graph.add("CCELoadImages", folder=folder, size=512)[0], **settings)
    return graph


def _gaps(events: Iterator[dict[str, Any]]) -> list[float]:
    """The seconds of each update but the first."""
    times = []
    for event in (event for event in events if event.get("phase") == "Inverting"):
        times.append(time.perf_counter())
        if event["done"] == event["total"]:
            break
    return [later - earlier for earlier, later in pairwise(times)]


def node_over_command(dtype: str, resolution: int) -> list[float]:
    import websocket

    settings = {"steps": UPDATES, "batch_size": 1, "dtype": dtype, "resolution": resolution}
    with _host_with_model() as (host, model):
        images = _write_photos(host.base / "input" / "one", 1, (512, 512))
        options = settings | {"model": model, "concept": "seven", "images": images, "out": host.base / "x.safetensors"}
        command = [*COMMAND, "--events", "invert", "--device=cpu", *_flags(options)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            usual = statistics.median(_gaps(json.loads(line)["progress"] for line in child.stdout or ()))
            child.communicate()
        socket = websocket.create_connection(f"{host.url.replace('http', 'ws')}/ws?clientId=bench", timeout=600)
        host.queue(_inverting("one", **settings), client_id="bench")
        return [gap / usual for gap in _gaps(json.loads(text)["data"] for text in iter(socket.recv, ""))]


@dataclass(frozen=True)
class Case:
    label: str
    verb: str
    options: dict[str, Any]
    graph: Any = None
    out: str | None = "out"  # the ending of a new name for each run


def _with(node: str, erasure: str = "none", model: str = "lab", **inputs: Any) -> Any:
    graph = Graph()
    wires = graph.add("CCELoadErasedCheckpoint", model=model, erasure=erasure)
    if node == "KSampler":
        graph.add("SaveImage", images=graph.draw(*wires[:3], "a photo of a seven", **inputs), filename_prefix="x")
    elif node == "PreviewAny":
        graph.add(node, source=wires[3])
    else:
        if node == "CCEAudit":
            inputs["base_model"], inputs["base_clip"], _ = graph.add(
                "CCELoadErasedCheckpoint", model=model, erasure="none"
            )[:3]
        graph.add(
            node, model=wires[0], clip=wires[1], vae=wires[2], kind="object", seed=0, **{"concept": "seven"} | inputs
        )
    return graph


def _cases(base: Path, model: Path) -> Iterator[Case]:
    tensors, on_lab = ".safetensors", {"model": "lab", "concept": "seven"}
    uce = {"model": model, "method": "uce", "concept": "seven"}
    yield Case("Full size: erase with UCE", "erase", uce, _with("CCEErase", model=MODEL, method="uce"), tensors)
    erased = base / "models" / "erasures" / "uce-seven.safetensors"  # as that node saved it
    loader = _with("PreviewAny", erased.name, MODEL)
    yield Case("Full size: inspect; load in the node", "inspect", {"file": erased, "model": model}, loader, None)
    small = {"concept": alone(partial(_label_of_noise, model))[1], "resolution": AUDIT_RESOLUTION, "dtype": "bf16"}
    graph = _with("CCEAudit", erased.name, MODEL, count=0, **small)
    yield Case(
        "Full size: audit at 64 px, where the name still draws it",
        "audit",
        small | {"model": model, "erased": erased},
        graph,
    )
    yield Case("Full size: export", "export", {"model": model, "erased": erased}, out=tensors)
    for count, size in ((30, (6000, 4000)), (300, (640, 512)), (3000, (640, 512))):
        images, once = _write_photos(base / "input" / str(count), count, size), {"steps": 1, "batch_size": 1}
        label = f"Full size: load, read {count:,} photos of {size[0] * size[1] / 1e6:.2g} MP, one update"
        options = {"model": model, "concept": "seven", "images": images} | once
        yield Case(label, "invert", options, _inverting(str(count), **once), tensors)
    for method in ERASURE_METHODS:
        yield Case(
            f"Lab: erase with {method}", "erase", on_lab | {"method": method}, _with("CCEErase", method=method), tensors
        )
    for count in (500, 5000):
        options = {"model": "lab", "prompt": "a photo of a seven", "count": count, "steps": 20}
        yield Case(
            f"Lab: generate {count:,}", "generate", options, _with("KSampler", count=count) if count <= 4096 else None
        )
    options = on_lab | {"erased": "lab-esd-seven"}
    yield Case("Lab: audit", "audit", options, _with("CCEAudit", "lab-esd-seven", count=0))
    yield Case(
        "Lab: audit with 1,000 pictures an arm",
        "audit",
        options | {"count": 1000},
        _with("CCEAudit", "lab-esd-seven", count=1000),
    )
    yield Case("Lab: sweep of 8 cells, as a trial", "sweep", {"plan": "lab", "trial": True})


def _seconds(work: Callable[[], object]) -> str:
    started = time.perf_counter()
    work()
    return f"{time.perf_counter() - started:.1f}"


def _timed(case: Case, host: Any) -> list[str]:
    def options() -> dict[str, Any]:
        return case.options | ({"out": host.base / f"{uuid.uuid4().hex}{case.out}"} if case.out else {})

    flags = [flag.removesuffix("=True") for flag in _flags(options())]
    times = [
        _seconds(partial(getattr(cce_engine, case.verb), **options())),
        _seconds(partial(subprocess.run, [*COMMAND, case.verb, *flags], check=True, capture_output=True)),
    ]
    try:
        return [*times, _seconds(partial(host.run, case.graph)) if case.graph else ""]
    except Exception as error:
        return [*times, f"refused: {error.args[0].strip()}"]
    finally:
        host.post("free", unload_models=True, free_memory=True)  # and with them, all cached results


@click.command()
@click.option("--only", multiple=True, default=[""], help="Only the jobs with one of these texts in their names.")
def main(only: tuple[str, ...]) -> None:
    click.echo(describe(torch.device("cpu")))
    started = time.perf_counter()
    subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)
    click.echo(f"cce --help: {time.perf_counter() - started:.2f} s")
    with _host_with_model() as (host, model):
        click.echo(
            next(
                line for line in (host.base / "log.txt").read_text().splitlines() if "seconds" in line and "CCE" in line
            )
        )
        header("Job", "Python, s", "Command, s", "Node, s")
        for case in (case for case in _cases(host.base, model) if any(text in case.label for text in only)):
            row(case.label, *_timed(case, host))


if __name__ == "__main__":
    main()
