"""CSV tables, read as spreadsheets and people save them, and written so that no cell becomes a formula."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from ..core.choices import MAX_COUNT
from ..core.errors import CCEError
from .reading import read_text

MAX_BYTES = 100_000_000
MAX_TITLE_ROWS = 50
END = "\ufdd0"  # marks the end of a table: Unicode reserves it, so no text holds it
SEPARATORS = ",;\t|"

Columns = Sequence[Sequence[str]]  # for each wanted column, the names that it may have, in order of preference
Rows = Iterator[tuple[int, list[str]]]


class NoHeaderError(CCEError):
    """The file is no table with the wanted columns."""


def read_table(path: Path, columns: Columns) -> Iterator[tuple[str, list[str]]]:
    """For each row, where it stands and its cells in the wanted columns."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise CCEError(f"{path} is larger than {MAX_BYTES // 10**6} MB.")
    text = read_text(path)
    for separator in SEPARATORS:
        rows = _rows(text, separator, path)
        for _, cells in islice(rows, MAX_TITLE_ROWS):
            header = _plain(cells)
            if all(set(_plain(names)) & set(header) for names in columns):
                return _body(path, header, [_column(path, header, names) for names in columns], rows)
    wanted = " and ".join(f"a column named {' or '.join(names)}" for names in columns)
    raise NoHeaderError(f"{path} has no header row with {wanted}.")


def _rows(text: str, separator: str, path: Path) -> Rows:
    # The extra row is lost only if a quote was left open, which would otherwise swallow rows without a word.
    reader = csv.reader(io.StringIO(f"{text}\n{END}"), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                raise csv.Error("a quote is opened and never closed")
            if any(cell.strip() for cell in cells):
                yield line, [" ".join(cell.split()) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise CCEError(f"{path}, line {line}: {error}.") from None


def _plain(names: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", name.casefold()) for name in names]


def _column(path: Path, header: list[str], names: Sequence[str]) -> int:
    name = next(name for name in _plain(names) if name in header)
    if header.count(name) > 1:
        raise CCEError(f"{path} has two {name} columns. Keep one.")
    return header.index(name)


def _body(path: Path, header: list[str], wanted: list[int], rows: Rows) -> Iterator[tuple[str, list[str]]]:
    width = max(index for index, name in enumerate(header) if name) + 1
    for count, (line, cells) in enumerate(rows, 1):
        if count > MAX_COUNT:
            raise CCEError(f"{path} has more than {MAX_COUNT:,} rows.")
        if any(cells[width:]):
            raise CCEError(
                f"{path}, line {line} has more cells than the header has names. "
                "Put text that holds the separator in quotes, or name the last column."
            )
        if _plain(cells) != header:  # where two tables were pasted together
            yield f"{path}, line {line}", [(cells + [""] * width)[index] for index in wanted]


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()
