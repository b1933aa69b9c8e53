"""Saving into the host's folders without ever replacing a file."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from ...cce_engine.files import OutputExistsError, safe_name


def save_as_new(folders: Sequence[Path], wanted: str, save: Callable[[Path], None]) -> str:
    """Returns the first free name. The host finds files by name in any subfolder and with any ending."""
    taken = {path.stem.casefold() for folder in folders for path in folder.rglob("*")}
    for number in count(1):
        name = safe_name(wanted)[:54] + f"_{number}" if number > 1 else safe_name(wanted)
        if name.casefold() in taken:
            continue
        try:
            save(folders[0] / f"{name}.safetensors")
        except OutputExistsError:
            continue  # another process has just taken it
        break
    return name
