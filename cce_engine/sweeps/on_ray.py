"""Running cells on Ray, one GPU each where the cluster has any. Every worker must see the same files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import CCEError, first_line
from .cells import Cell, run_cell


def run_on_ray(cells: Sequence[Cell], sweep: Path, device: str, address: str) -> Iterator[tuple[Cell, str | None]]:
    """Yields each cell as it ends, with the reason if it failed."""
    try:
        import ray
    except ImportError:
        raise CCEError("Ray is an optional extra. Run `pip install ray`.") from None
    was_running = ray.is_initialized()
    try:
        if not was_running:
            # A cluster of our own listens on loopback only: Ray runs the code of whoever can reach it.
            ray.init(
                address, **({"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {})
            )
    except (ConnectionError, ValueError) as error:
        raise CCEError(f"Cannot reach Ray at {address}: {first_line(error)}") from None
    try:
        gpus = int("GPU" in ray.cluster_resources() and device != "cpu")
        task = ray.remote(num_cpus=1, num_gpus=gpus)(_run_if_shared)
        running = {task.remote(cell, sweep, device): cell for cell in cells}
        while running:
            (ended,), _ = ray.wait(list(running))
            try:
                error = ray.get(ended)
            except ray.exceptions.RayError as crash:
                error = f"Its worker failed: {first_line(crash)}"
            yield running.pop(ended), error
    finally:
        if not was_running:
            ray.shutdown()


def _run_if_shared(cell: Cell, sweep: Path, device: str) -> str | None:
    if not sweep.is_dir():
        return f"A worker cannot see {sweep}. Put the sweep's folder on a disk that all machines share."
    return run_cell(cell, sweep, device)
