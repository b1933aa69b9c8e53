"""Writing outputs whole or not at all, and never over an earlier result unasked."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import CCEError
from .reading import read_json


class OutputExistsError(CCEError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")


def prepare_output(path: Path, overwrite: bool) -> None:
    """Fail now, not after a long run, if the file could not be written."""
    if path.is_dir():
        raise CCEError(f"{path} is a folder, but a file is to be written there.")
    if path.exists() and not overwrite:
        raise OutputExistsError(path)
    with _draft_of(path) as draft:
        draft.touch()


def require_own(record: Path, keys: set[str], outputs: Iterable[Path]) -> None:
    """CCE writes `record` before the other `outputs`. Unless it is there with its `keys`, they are not CCE's."""
    if record.is_file() and keys <= read_json(record).keys():
        return
    for path in outputs:
        if path.exists():
            raise CCEError(f"{path} is in the way, and no {record.name} of CCE's accounts for it. Move it away.")


@contextmanager
def writing(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which takes the name `path` only if the block succeeds."""
    with _draft_of(path) as draft:
        yield draft
        if overwrite:
            draft.replace(path)
            return
        try:
            _claim(draft, path)
        except FileExistsError:
            raise OutputExistsError(path) from None


def _claim(draft: Path, path: Path) -> None:
    """Of two runs with one name, only one succeeds. With a link, not even a kill can leave an empty file."""
    try:
        os.link(draft, path)
    except OSError:  # the name is taken, or the disk is of a kind that has no links
        path.touch(exist_ok=False)
        draft.replace(path)


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CCEError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: Path, text: str, overwrite: bool = False) -> None:
    with writing(path, overwrite) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")  # for a path that is not UTF-8


def write_json(path: Path, value: Any, overwrite: bool = False) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n", overwrite)
