"""`cce demo`: a small audit of the shipped erasure of the lab model."""

from pathlib import Path

from .. import lab
from ..auditing.report import FACTS, Report
from ..core.errors import CCEError
from ..core.progress import Progress, silent
from ..files.outputs import prepare_output
from ..files.paths import PathLike
from ..files.pictures import save_png
from .audit import audit
from .options import RunOptions


def demo(
    out: PathLike = "cce-demo",
    *,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Report:
    """Writes an audit's three files, and grid.png with the original, erased and inverted pictures."""
    grid = Path(out).expanduser() / "grid.png"
    prepare_output(grid, overwrite)
    if grid.exists() and not grid.with_name(FACTS).exists():
        raise CCEError(f"{grid} is in the way, and no demo in this folder wrote it. Move it away.")
    options = RunOptions(seed=seed, device=device, overwrite=overwrite, progress=progress)
    report = audit("lab", lab.DEMO_CONCEPT, out, erased=lab.DEMO_ERASURE, **options)
    save_png(report.grid(), grid, overwrite)
    return report
