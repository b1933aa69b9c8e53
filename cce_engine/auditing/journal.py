"""What an audit has finished so far, kept in its folder so that an interrupted one goes on where it stopped."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import CCEError
from ..files import prepare_output, read_json, write_json

OUTPUTS = ("embedding.safetensors", "report.html", "report.json")  # in the order written; the last marks the end
UNFINISHED = ".unfinished"


def require_free(folder: Path, overwrite: bool) -> None:
    """An unfinished audit may have written some of its outputs already; they are its own to replace."""
    for name in OUTPUTS[-1:] if (folder / UNFINISHED).is_dir() else OUTPUTS:
        prepare_output(folder / name, overwrite)


class Journal:
    def __init__(self, folder: Path, identity: dict[str, Any], overwrite: bool) -> None:
        """`identity` holds everything that the results depend on."""
        require_free(folder, overwrite)
        self._folder = folder / UNFINISHED
        marker = self._folder / "identity.json"
        if marker.exists() and (earlier := read_json(marker)) != identity:
            if not overwrite:
                differing = ", ".join(name for name in identity if earlier.get(name) != identity[name])
                raise CCEError(
                    f"{folder} holds an unfinished audit that differs in: {differing}. Repeat its settings to resume "
                    "it, choose another folder, or pass --overwrite to discard it."
                )
            self.discard()
        write_json(marker, identity, overwrite=True)

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        path = self._folder / f"{name}.json"
        if not path.exists():
            write_json(path, {"result": work()}, overwrite=True)
        return read_json(path)["result"]

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
