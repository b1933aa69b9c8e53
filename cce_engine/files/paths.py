"""Names of files, and telling when files have changed."""

import hashlib
import os
import re
from pathlib import Path

PathLike = str | os.PathLike[str]


def safe_name(text: str) -> str:
    """A name that is one word to every host's prompt parser and a plain file name on every system."""
    name = re.sub(r"[^\w-]+", "-", text).strip("-")[:60] or "concept"
    return f"{name}-concept" if re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", name, re.IGNORECASE) else name


def files_under(*paths: Path | None) -> list[Path]:
    return [file for path in paths if path for file in [path, *sorted(path.rglob("*"))] if file.is_file()]


def stamp(*paths: Path | None) -> str:
    """Changes whenever a file at or under these paths does."""
    states = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files_under(*paths)]
    return hashlib.sha256(ascii(states).encode()).hexdigest()
