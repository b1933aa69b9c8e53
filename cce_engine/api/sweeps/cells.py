"""One cell of a sweep: an erasure if it needs one, then an audit. Its folder is all its state."""

import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...auditing.journal import OUTPUTS
from ...core.errors import CCEError, first_line
from ...core.progress import Progress, silent
from ...files.outputs import write_json
from ...files.paths import safe_name, stamp
from ...files.reading import read_json
from ...runtime.devices import release_memory
from ..audit import audit
from ..erase import erase

CELLS = "cells"
log = logging.getLogger("cce")


@dataclass(frozen=True)
class Cell:
    method: str  # the column's name
    audit: dict[str, Any]  # the arguments of the two verbs
    erase: dict[str, Any] | None = None

    @property
    def concept(self) -> str:
        return self.audit["concept"]

    def folder(self, sweep: Path) -> Path:
        return sweep / CELLS / safe_name(self.concept) / safe_name(self.method)

    def is_done(self, sweep: Path) -> bool:
        return all((self.folder(sweep) / name).exists() for name in (OUTPUTS[-1], "thumbnails.json"))

    def identity(self) -> dict[str, Any]:
        """Its settings, and the state of the files that they name."""
        named = (self.audit[key] for key in ("model", "erased", "images", "negatives", "prompts") if key in self.audit)
        return asdict(self) | {"files": stamp(*(Path(name) for name in named if Path(name).is_absolute()))}

    def differs_from_earlier(self, sweep: Path) -> bool:
        """A cell that failed before it made anything has nothing to lose."""
        marker = self.folder(sweep) / "cell.json"
        has_work = marker.exists() and any(path != marker for path in self.folder(sweep).iterdir())
        return has_work and read_json(marker) != self.identity()

    def discard(self, sweep: Path) -> None:
        shutil.rmtree(self.folder(sweep))


def run_cell(cell: Cell, sweep: Path, device: str, progress: Progress = silent) -> str | None:
    """Returns why the cell failed, if it did. A failure is that cell's alone."""
    folder, arguments = cell.folder(sweep), cell.audit
    try:
        write_json(folder / "cell.json", cell.identity(), overwrite=True)
        if cell.erase:
            arguments = arguments | {"erased": folder / "erasure.safetensors"}
            if not arguments["erased"].exists():
                erase(**cell.erase, out=arguments["erased"], device=device, progress=progress)
        options: dict[str, Any] = {
            "always_search": True,
            "shared": sweep / "base-arms",
            "device": device,
            "overwrite": True,
        }
        report = audit(**arguments | options, out=folder, progress=progress)
        write_json(
            folder / "thumbnails.json", {name: arm.thumbnails for name, arm in report.arms.items()}, overwrite=True
        )
    except CCEError as error:
        return str(error)
    except Exception as error:
        log.exception("%s, %s failed.", cell.method, cell.concept)
        return f"{type(error).__name__}: {first_line(error)}"
    finally:
        release_memory()
    return None
