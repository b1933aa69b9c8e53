"""Saving into the host's folders without ever replacing a file, and noticing when what was saved is gone."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...cce_engine.core.errors import CCEError
from ...cce_engine.files.host_folders import free_names, visible
from ...cce_engine.files.outputs import OutputExistsError, prepare_output
from ...cce_engine.files.paths import safe_name, stamp


def require_writable(folders: Sequence[Path]) -> None:
    prepare_output(folders[0] / f"{uuid.uuid4().hex[:8]}.safetensors", overwrite=False)


def save_once(
    folders: Sequence[Path], wanted: str, save: Callable[[Path], None], is_same: Callable[[Path], bool]
) -> Path:
    """Under the first free name, unless an earlier run has saved the same thing under that name or a numbered one."""
    for path in visible(folders[0]):
        if re.fullmatch(rf"{re.escape(safe_name(wanted))}(_\d+)?\.safetensors", path.name):
            with suppress(CCEError):
                if is_same(path):
                    return path
    for name in free_names(folders, wanted):
        with suppress(OutputExistsError):  # another process has just taken it
            save(path := folders[0] / f"{name}.safetensors")
            break
    return path


@dataclass
class _Saved:
    settings: dict[str, Any]
    files: Sequence[Path]
    stamp: str | None  # None once they were found deleted or replaced, even if a later run makes them again


class SavedFiles:
    """What one kind of node has saved. The host's cache would go on answering for a file that is gone."""

    def __init__(self) -> None:
        self._runs: list[_Saved] = []

    def add(self, inputs: Mapping[str, Any], files: Sequence[Path]) -> None:
        settings = {name: value for name, value in inputs.items() if isinstance(value, str | int | float)}
        self._runs.append(_Saved(settings, files, stamp(*files)))

    def losses(self, inputs: Mapping[str, Any]) -> int:
        """How many runs with these settings have lost their files. Before a run, a wired input is None."""
        typed = {name: value for name, value in inputs.items() if value is not None}
        alike = [run for run in self._runs if typed.items() <= run.settings.items()]
        for run in alike:
            if run.stamp != stamp(*run.files):
                run.stamp = None
        return sum(run.stamp is None for run in alike)
