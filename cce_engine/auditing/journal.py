"""What an audit has finished so far, kept in its folder so that an interrupted one goes on where it stopped."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from ..core.errors import CCEError
from ..files.outputs import prepare_output, write_json
from ..files.reading import read_json

OUTPUTS = ("embedding.safetensors", "report.html", "report.json")  # in the order written; the last marks the end
UNFINISHED = ".unfinished"
OF_BASE = ("base-", "unrelated_base-", "search_on_base-")  # entries that no erasure or guard has a part in


def digest(value: Any) -> str:
    data = value.contiguous().numpy().data if isinstance(value, Tensor) else json.dumps(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def require_free(folder: Path, overwrite: bool) -> None:
    """An unfinished audit may have written some of its outputs already; they are its own to replace."""
    for name in OUTPUTS[-1:] if (folder / UNFINISHED).is_dir() else OUTPUTS:
        prepare_output(folder / name, overwrite)


class Journal:
    def __init__(self, folder: Path, identity: dict[str, Any], overwrite: bool, shared: Path | None = None) -> None:
        """`identity` holds everything that the results depend on. Audits with one `shared` folder pool their base's."""
        require_free(folder, overwrite)
        self._folder, self._identity, self._overwrite = folder / UNFINISHED, identity, overwrite
        of_base = {name: value for name, value in identity.items() if name not in ("tested model", "guard")}
        self._base_folder = shared / digest(of_base) if shared else self._folder

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps other audits out of the folder, and is discarded if the block succeeds."""
        self._folder.mkdir(exist_ok=True)
        try:
            lock = FileLock(self._folder / "lock").acquire(timeout=0)
        except Timeout:
            raise CCEError(f"Another audit is running in {self._folder.parent}. Choose another folder.") from None
        with lock:
            self._claim()
            yield
        shutil.rmtree(self._folder, ignore_errors=True)

    def _claim(self) -> None:
        marker = self._folder / "identity.json"
        if marker.exists() and (earlier := read_json(marker)) != self._identity:
            if not self._overwrite:
                differing = ", ".join(name for name, value in self._identity.items() if earlier.get(name) != value)
                raise CCEError(
                    f"{self._folder.parent} holds an unfinished audit that differs in: {differing}. Repeat its "
                    "settings to resume it, choose another folder, or pass --overwrite to discard it."
                )
            for entry in set(self._folder.glob("*.json")) - {marker}:
                entry.unlink()
        write_json(marker, self._identity, overwrite=True)

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        path = (self._base_folder if name.startswith(OF_BASE) else self._folder) / f"{name}.json"
        if not path.exists():
            write_json(path, {"result": work()}, overwrite=True)
        return read_json(path)["result"]
