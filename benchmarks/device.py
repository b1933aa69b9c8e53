"""`python -m benchmarks.device`: the rows of docs/benchmarks.md that need a GPU. On a CPU it uses the lab model."""

import statistics

import click
import torch

from cce_engine.api.sources import open_model
from cce_engine.backbones.loader import Loader
from cce_engine.lab.full_size import ARCHITECTURES, random_checkpoint
from cce_engine.runtime.devices import pick_device, release_memory, room_on
from cce_engine.runtime.precision import dtype_name
from cce_engine.weights.checkpoint import Checkpoint

from .hardware import describe
from .stages import audit_stages, sa_stages
from .tables import header, row
from .updates import timed_rounds, whole_run

ROUNDS = 3
UPDATES = 100
ROOM_FOR_GUARDS = 18e9  # the paper's update under SLD keeps six graphs, beside a second copy of the model
# A job, its family, its stages, and the gigabytes of the smallest card that it is meant for.
JOBS = (
    ("SD 1.x audit", "sd1", audit_stages, 8),
    ("SDXL audit", "sdxl", audit_stages, 12),
    ("SA on all of SD 1.x's UNet", "sd1", sa_stages, 24),
)


def _checkpoint(family: str, device: torch.device) -> Checkpoint:
    return open_model("lab") if device.type == "cpu" else random_checkpoint(ARCHITECTURES[family])


def print_times(device: torch.device) -> None:
    model = Loader(str(device)).load(_checkpoint("sd1", device))
    whole = whole_run(model, UPDATES, 4)
    rounds = timed_rounds(model, 1, ROUNDS, plain_only=device.type == "cuda" and room_on(device) < ROOM_FOR_GUARDS)
    header(f"In {dtype_name(model.dtype)} at {model.resolution} px", "Seconds")
    row(f"{UPDATES} updates of 4 pictures, with their encoding", f"{whole:.3g}")
    for name in rounds[0]:
        row(f"One update or step: {name}", f"{statistics.median(times[name] for times in rounds):.3g}")


def print_memory(device: torch.device) -> None:
    """A CPU runs the jobs, but reports no memory."""
    is_card = device.type == "cuda"
    header("Job", "Peak allocated, GB", "Peak reserved, GB")
    for job, family, stages, gigabytes in JOBS:
        if is_card and torch.cuda.mem_get_info(device)[1] < 0.95e9 * gigabytes:
            row(job, "the card is too small", "")
            continue
        release_memory()
        if is_card:
            torch.cuda.reset_peak_memory_stats(device)
        list(stages(_checkpoint(family, device), device, "auto"))
        peaks = torch.cuda.memory_stats(device) if is_card else {}
        sizes = (peaks.get(f"{kind}_bytes.all.peak") for kind in ("allocated", "reserved"))
        row(job, *(f"{size / 1e9:.1f}" if size else "none" for size in sizes))


@click.command()
@click.option("--device", "name", type=click.Choice(["cuda", "cpu"]), default="cuda")
def main(name: str) -> None:
    device = pick_device(name)
    click.echo(describe(device))
    print_times(device)
    print_memory(device)


if __name__ == "__main__":
    main()
