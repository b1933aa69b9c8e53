"""Saving into the host's folders without ever replacing a file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ...cce_engine.files import OutputExistsError
from ...cce_engine.host_folders import free_names


def save_as_new(folders: Sequence[Path], wanted: str, save: Callable[[Path], None]) -> str:
    """Returns the first free name."""
    for name in free_names(folders, wanted):
        try:
            save(folders[0] / f"{name}.safetensors")
        except OutputExistsError:
            continue  # another process has just taken it
        break
    return name
