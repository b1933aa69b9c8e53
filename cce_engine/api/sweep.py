"""`cce sweep`: methods by concepts."""

import logging
from pathlib import Path

from ..core.errors import CCEError, some_of
from ..core.progress import Progress, silent
from ..files.outputs import prepare_output
from ..files.paths import PathLike
from .sources import open_model
from .sweeps.cells import CELLS, run_cell
from .sweeps.on_ray import run_on_ray
from .sweeps.plan_file import read_plan
from .sweeps.table import TABLES, Table

log = logging.getLogger("cce")


def sweep(
    plan: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    trial: bool = False,
    ray: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Table:
    """Runs the cells that `out` does not hold yet. `overwrite` lets it redo those whose settings have changed."""
    planned, folder = read_plan(plan, model, trial), Path(out).expanduser().absolute()
    for name in TABLES:
        prepare_output(folder / name, overwrite or (folder / CELLS).is_dir())
    open_model(planned.model)  # a model that cannot be opened would fail every cell alike
    changed = [cell for cell in planned.cells if cell.differs_from_earlier(folder)]
    if changed and not overwrite:
        names = some_of(f"{cell.method} on {cell.concept}" for cell in changed)
        raise CCEError(
            f"{folder} holds cells that ran with other settings or files: {names}. Pass --overwrite to redo them."
        )
    for cell in changed:
        cell.discard(folder)
    (folder / CELLS).mkdir(exist_ok=True)
    waiting, errors = [cell for cell in planned.cells if not cell.is_done(folder)], dict[Path, str]()
    log.info("%d of %d cells are still to run.", len(waiting), len(planned.cells))
    Table(planned, folder, errors).write()
    in_turn = ((cell, run_cell(cell, folder, device, progress)) for cell in waiting)
    for done, (cell, error) in enumerate(run_on_ray(waiting, folder, device, ray) if ray else in_turn, 1):
        log.info("Cell %d of %d, %s on %s: %s", done, len(waiting), cell.method, cell.concept, error or "done.")
        errors |= {cell.folder(folder): error} if error else {}
        Table(planned, folder, errors).write()
    return Table(planned, folder, errors)
