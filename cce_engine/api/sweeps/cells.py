"""One cell of a sweep: an erasure if it needs one, then an audit. Its folder is all its state."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...auditing.journal import UNFINISHED, entries_in
from ...auditing.kept_pictures import kept_pictures
from ...auditing.report import OUTPUTS, Origin
from ...core.errors import CCEError, first_line
from ...core.progress import Progress, silent
from ...core.version import __version__
from ...files.outputs import require_own, write_json
from ...files.paths import files_under, safe_name, stamp
from ...files.reading import read_json
from ...files.tensors import read_tensor_file
from ...runtime.devices import release_memory
from ..audit import audit
from ..erase import erase
from ..harden import hardened_erasure
from ..judge_names import JUDGES

CELLS = "cells"
MARKER = "cell.json"
ERASURE = "erasure.safetensors"
UNHARDENED = "unhardened.safetensors"
THUMBNAILS = "thumbnails.json"
TABLE_LINK = "../../../table.html"  # from a cell's folder
LAST_UNSOUND_RELEASE = (0, 2, 0)  # up to this one, `not-recovered` could be false
log = logging.getLogger("cce")

Arguments = dict[str, Any]  # a verb's keyword arguments


def has_old_rules(release: str) -> bool:
    return tuple(int(number) for number in re.findall(r"\d+", release)[:3]) <= LAST_UNSOUND_RELEASE


@dataclass(frozen=True)
class Cell:
    method: str  # the column's name
    audit: Arguments
    erase: Arguments | None = None
    harden: Arguments | None = None
    is_repeat: bool = False  # with a seed after the plan's first

    @property
    def seed(self) -> int:
        return self.audit.get("seed", 0)

    @property
    def name(self) -> str:
        return f"{self.method} on {self.concept}" + (f" with seed {self.seed}" if self.is_repeat else "")

    @property
    def concept(self) -> str:
        return self.audit["concept"]

    @property
    def eraser(self) -> str | None:
        return self.erase["method"] if self.erase else None

    @property
    def sources(self) -> list[Path]:
        given = (self.harden or {}) | self.audit
        named = (given[key] for key in ("model", "erased", "images", "negatives", "prompts") if key in given)
        return [Path(name) for name in named if Path(name).is_absolute()]

    @property
    def judges(self) -> list[Path]:
        named = (self.audit[key] for key in ("judge", "judge_weights", "clip") if key in self.audit)
        return [Path(name) for name in named if name not in JUDGES and Path(name).exists()]

    def identity(self) -> dict[str, Any]:
        """Its settings, and the state of the files that they name."""
        judges = {"judges": stamp(*self.judges)} if self.judges else {}
        settings = {"method": self.method, "audit": self.audit, "erase": self.erase}
        return settings | ({"harden": self.harden} if self.harden else {}) | {"files": stamp(*self.sources)} | judges

    def _earlier(self, sweep: Path) -> dict[str, Any]:
        """The identity that it last ran with. Earlier releases named the seed 0 if the plan did."""
        earlier = read_json(self.folder(sweep) / MARKER)
        for arguments in (earlier["audit"], earlier["erase"] or {}):
            if arguments.get("seed") == 0:
                del arguments["seed"]
        return earlier

    def folder(self, sweep: Path) -> Path:
        name = safe_name(self.method) + (f".seed-{self.seed}" if self.is_repeat else "")  # no safe name has a dot
        return sweep / CELLS / safe_name(self.concept) / name

    def report(self, sweep: Path) -> dict[str, Any]:
        """The content of report.json, or nothing if the cell has not finished."""
        folder = self.folder(sweep)
        is_done = (folder / THUMBNAILS).exists() and (folder / "report.json").exists()
        return read_json(folder / "report.json") if is_done else {}

    def is_doubtful(self, sweep: Path) -> bool:
        report = self.report(sweep)
        return report.get("verdict") == "not-recovered" and has_old_rules(report["cce_version"])

    def lacks_pictures(self, sweep: Path) -> bool:
        report = self.report(sweep)
        return bool(report) and not report["pixelated"] and not any(kept_pictures(self.folder(sweep)))

    def outputs(self, sweep: Path) -> list[Path]:
        """The files that a run of it writes, less its kept pictures. All else in its folder is left alone."""
        folder, names = self.folder(sweep), (THUMBNAILS, *OUTPUTS, *_erasures(self.erase, self.harden))
        return [*(folder / name for name in names), *entries_in(folder / UNFINISHED)]

    def require_own_files(self, sweep: Path) -> None:
        marker = self.folder(sweep) / MARKER
        require_own(marker, {"audit", "erase", "files"}, [marker, *self.outputs(sweep)])
        for path in files_under(*self.outputs(sweep)):
            is_foreign = path.suffix == ".safetensors" and not read_tensor_file(path).record()
            earlier = read_json(marker)
            made = _erasures(earlier["erase"], earlier.get("harden"))
            if is_foreign or (path.name in (ERASURE, UNHARDENED) and path.name not in made):
                raise CCEError(f"{path} is in the way, and is not from this cell's last run. Move it away.")

    def differs_from_earlier(self, sweep: Path) -> bool:
        if not files_under(*self.outputs(sweep)):  # it failed before it made anything, so it has nothing to lose
            return False
        marker = self.folder(sweep) / MARKER
        earlier = self._earlier(sweep)
        # 0.2.0 did not stamp judges. One that is no newer than the cell is taken for the one that judged it.
        if self.judges and all(file.stat().st_mtime <= marker.stat().st_mtime for file in files_under(*self.judges)):
            earlier.setdefault("judges", stamp(*self.judges))
        if self.audit.get("protocol") == "paper" and has_old_rules(self.report(sweep).get("cce_version", __version__)):
            earlier["audit"].setdefault("protocol", "paper")  # the only one that those releases had
        return earlier != self.identity()

    def stale_files(self, sweep: Path) -> list[Path]:
        """What must go before it is redone. Its erasure stays if the same one would be made again."""
        earlier, now = self._earlier(sweep), self.identity()
        causes = ("erase", "harden", "files", *(["judges"] if self.harden else []))
        spared = (ERASURE, UNHARDENED) if all(earlier.get(key) == now.get(key) for key in causes) else ()
        return [*(path for path in self.outputs(sweep) if path.name not in spared), *kept_pictures(self.folder(sweep))]


def _erasures(erase: Arguments | None, harden: Arguments | None) -> list[str]:
    """The files that these steps make, in their order."""
    if erase and harden:
        return [UNHARDENED, ERASURE]
    return [ERASURE] if erase or harden else []


def _make_erasure(cell: Cell, folder: Path, device: str, progress: Progress) -> Arguments:
    """The audit's argument for it, if the cell makes one."""
    made = [folder / name for name in _erasures(cell.erase, cell.harden)]
    if cell.erase and not made[0].exists():
        erase(**cell.erase, out=made[0], device=device, progress=progress)
    if cell.harden and not made[-1].exists():
        arguments: Arguments = cell.harden | ({"erased": made[0]} if cell.erase else {})
        hardened_erasure(**arguments, out=made[-1], device=device, progress=progress, overwrite=True)
    return {"erased": made[-1]} if made else {}


def run_cell(cell: Cell, sweep: Path, device: str, keep_pictures: bool, progress: Progress = silent) -> str | None:
    """Returns why the cell failed, if it did. A failure is that cell's alone."""
    folder = cell.folder(sweep)
    try:
        if read_json(folder / MARKER) != cell.identity():
            raise CCEError("Its files have changed since the sweep started.")
        arguments: Arguments = {"quality": True} | cell.audit | _make_erasure(cell, folder, device, progress)
        arguments |= {"always_search": True, "shared": sweep / "base-arms", "overwrite": True}
        report = audit(**arguments, keep_pictures=keep_pictures, out=folder, device=device, progress=progress)
        for note in report.facts["notes"]:  # such as why the table lacks a distance
            log.info("%s", note)
        report.write_page(Origin(TABLE_LINK, cell.method, cell.eraser))
        write_json(folder / THUMBNAILS, {name: arm.thumbnails for name, arm in report.arms.items()}, overwrite=True)
    except CCEError as error:
        return str(error)
    except Exception as error:
        log.exception("%s failed.", cell.name)
        return f"{type(error).__name__}: {first_line(error)}"
    finally:
        release_memory()
    return None
