"""`cce sweep`: methods by concepts."""

import logging
from pathlib import Path

from filelock import FileLock, Timeout

from ..auditing.kept_pictures import remove_files
from ..core.errors import CCEError, some_of
from ..core.progress import Progress, silent
from ..files.outputs import prepare_output, require_own, write_json
from ..files.paths import PathLike, files_under
from .sources import open_model
from .sweeps.cells import MARKER, Cell, run_cell
from .sweeps.on_ray import run_on_ray
from .sweeps.plan_file import SweepPlan, read_plan
from .sweeps.table import Table
from .sweeps.table_files import TABLES, own_paper_files, write_for_paper, write_table

log = logging.getLogger("cce")


def sweep(
    plan: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    trial: bool = False,
    ray: str | None = None,
    keep_pictures: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Table:
    """Runs the cells that `out` does not hold yet. `overwrite` lets it redo those that are out of date."""
    planned = read_plan(plan, model, trial)
    folder = Path(out).expanduser().absolute()
    if str(folder).encode(errors="replace").decode() != str(folder):
        raise CCEError(
            f"The path {str(folder)!a} is not UTF-8, so safetensors cannot open files there. Choose another."
        )
    for name in TABLES:
        prepare_output(folder / name, overwrite=True)
    open_model(planned.model)  # a model that cannot be opened would fail every cell alike
    try:
        lock = FileLock(folder / ".sweep.lock").acquire(timeout=0)
    except Timeout:
        raise CCEError(f"Another sweep is running in {folder}. Wait for it, or choose another folder.") from None
    with lock:
        _prepare(planned.cells, folder, keep_pictures, overwrite)
        table = _run(planned, folder, ray, device, keep_pictures, progress)
        write_for_paper(table)
    return table


def _prepare(cells: list[Cell], folder: Path, keep_pictures: bool, overwrite: bool) -> None:
    """Clears the cells that are to be redone. Every refusal comes before the first file is touched."""
    tables = [folder / name for name in TABLES]
    require_own(tables[0], {"cells", "averages"}, tables)
    for cell in cells:
        cell.require_own_files(folder)
    redone = [cell for cell in cells if cell.differs_from_earlier(folder)]
    if redone and not overwrite:
        names = some_of(cell.name for cell in redone)
        raise CCEError(
            f"{folder} holds cells that ran with other settings or files: {names}. Pass --overwrite to redo them."
        )
    lacking = [cell for cell in cells if keep_pictures and cell.lacks_pictures(folder)]
    if overwrite:
        redone += [*lacking, *(cell for cell in cells if cell.is_doubtful(folder))]
    elif lacking:
        names = some_of(cell.name for cell in lacking)
        log.warning("These cells finished without keeping their pictures: %s. Pass --overwrite to redo them.", names)
    stale = [*own_paper_files(folder), *(path for cell in redone for path in cell.stale_files(folder))]
    _require_inputs_spared(cells, [*tables, *stale])
    remove_files(stale)
    for cell in cells:
        write_json(cell.folder(folder) / MARKER, cell.identity(), overwrite=True)


def _require_inputs_spared(cells: list[Cell], replaced: list[Path]) -> None:
    named = {path for cell in cells for path in (*cell.sources, *cell.judges)}
    inputs = {path.resolve() for path in (*named, *files_under(*named))}
    for path in replaced:
        if inputs.intersection([path.resolve(), *path.resolve().parents]):
            raise CCEError(f"The sweep would write over {path}, which is among the plan's inputs. Keep the two apart.")


def _run(plan: SweepPlan, folder: Path, ray: str | None, device: str, keep_pictures: bool, progress: Progress) -> Table:
    waiting = [cell for cell in plan.cells if not cell.report(folder)]
    log.info("%d of %d cells are still to run.", len(waiting), len(plan.cells))
    errors: dict[Path, str] = {}
    write_table(Table(plan, folder, errors))
    in_turn = ((cell, run_cell(cell, folder, device, keep_pictures, progress)) for cell in waiting)
    ended = run_on_ray(waiting, folder, device, keep_pictures, ray) if ray else in_turn
    for done, (cell, error) in enumerate(ended, 1):
        log.info("Cell %d of %d, %s: %s", done, len(waiting), cell.name, error or "done.")
        if error:
            errors[cell.folder(folder)] = error
        write_table(Table(plan, folder, errors))
    return Table(plan, folder, errors)
