"""Saving into the host's folders without ever replacing a file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ...cce_engine.files.host_folders import free_names
from ...cce_engine.files.outputs import OutputExistsError


def save_as_new(folders: Sequence[Path], wanted: str, save: Callable[[Path], None]) -> str:
    """Returns the first free name."""
    for name in free_names(folders, wanted):
        try:
            save(folders[0] / f"{name}.safetensors")
        except OutputExistsError:
            continue  # another process has just taken it
        break
    return name
