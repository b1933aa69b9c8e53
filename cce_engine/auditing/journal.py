"""What an audit has finished so far, kept in its folder so that an interrupted one goes on where it stopped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..core.errors import CCEError
from ..files.outputs import write_json
from ..files.reading import read_json
from .setup import TESTED_ONLY, digest

UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class Journal:
    folder: Path
    base_folder: Path  # for what depends on the base alone, which the audits of a sweep share

    def path(self, name: str, is_of_base: bool) -> Path:
        return (self.base_folder if is_of_base else self.folder) / name

    def remember(self, name: str, work: Callable[[], Any], is_of_base: bool = False, files: Sequence[Path] = ()) -> Any:
        """The work also writes the `files`, and is done again if one is missing."""
        path = self.path(f"{name}.json", is_of_base)
        if not all(each.exists() for each in (path, *files)):
            write_json(path, {"result": work()}, overwrite=True)
        return read_json(path)["result"]

    def clear(self) -> None:
        for entry in entries_in(self.folder):
            entry.unlink()


def entries_in(folder: Path) -> list[Path]:
    return [*folder.glob("*.png"), *folder.glob("round-*.safetensors"), *folder.glob("*.json")]


@contextmanager
def open_journal(
    out: Path, identity: dict[str, Any], overwrite: bool, shared: Path | None, job: str = "audit"
) -> Iterator[Journal]:
    """Keeps other audits out of the folder, and is discarded if the block succeeds."""
    folder, of_base = out / UNFINISHED, {name: value for name, value in identity.items() if name not in TESTED_ONLY}
    journal = Journal(folder, shared / digest(of_base) if shared else folder)
    folder.mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise CCEError(f"Another {job} is running in {out}. Choose another folder.") from None
    with lock:
        marker = folder / "identity.json"
        if marker.exists() and (earlier := read_json(marker)) != identity:
            if not overwrite:
                differing = ", ".join(name for name in identity | earlier if earlier.get(name) != identity.get(name))
                raise CCEError(
                    f"{out} holds an unfinished {job} that differs in: {differing}. Repeat its settings to resume it, "
                    "choose another folder, or pass --overwrite to discard it."
                )
            journal.clear()
        write_json(marker, identity, overwrite=True)
        yield journal
        journal.clear()
    with suppress(OSError):  # anything else in the folder is not the audit's to delete
        (folder / "lock").unlink(missing_ok=True)
        folder.rmdir()
