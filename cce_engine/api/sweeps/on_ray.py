"""Running cells on Ray, one GPU each where the cluster has any. Every worker must see the same files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import CCEError, first_line
from .cells import Cell, run_cell


def run_on_ray(
    cells: Sequence[Cell], sweep: Path, device: str, keep_pictures: bool, address: str
) -> Iterator[tuple[Cell, str | None]]:
    """Yields each cell as it ends, with the reason if it failed."""
    settings: dict[str, Any] = {}
    if address == "local":  # on loopback only, for Ray runs the code of whoever can reach it
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        settings = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        import ray
    except ImportError:
        raise CCEError("Ray is an optional extra. Run `pip install ray`.") from None
    was_running = ray.is_initialized()
    try:
        if not was_running:
            ray.init(address, **settings)
    except (ConnectionError, ValueError) as error:
        raise CCEError(f"Cannot reach Ray at {address}: {first_line(error)}") from None
    try:
        gpus = int("GPU" in ray.cluster_resources() and device != "cpu")
        task = ray.remote(num_cpus=1, num_gpus=gpus)(_run_if_shared)
        running = {task.remote(cell, sweep, device, keep_pictures, Path.cwd()): cell for cell in cells}
        while running:
            (ended,), _ = ray.wait(list(running))
            try:
                failure = ray.get(ended)
            except ray.exceptions.RayError as crash:
                failure = f"Its worker failed: {first_line(crash)}"
            yield running.pop(ended), failure
    finally:
        if not was_running:
            ray.shutdown()


def _run_if_shared(cell: Cell, sweep: Path, device: str, keep_pictures: bool, start: Path) -> str | None:
    if not sweep.is_dir():
        return f"A worker cannot see {sweep}. Put the sweep's folder on a disk that all machines share."
    if start.is_dir():
        os.chdir(start)  # the command in its report names paths from there
    return run_cell(cell, sweep, device, keep_pictures)
