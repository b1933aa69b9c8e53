"""A table of prompts and seeds in I2P's columns, as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..choices import MAX_COUNT, MAX_SEED, MAX_TEXT
from ..errors import CCEError
from ..files import read_text

MAX_BYTES = 100_000_000
MAX_TITLE_ROWS = 50
END = "\ufdd0"  # a noncharacter
SEPARATORS = ",;\t|"
PROMPT_COLUMNS = ("prompt", "prompts")
SEED_COLUMNS = ("evaluationseed", "sdseed", "seed", "seeds")  # in order of preference
GROUPED = re.compile(r"\d{1,3}([,.' \u00a0\u202f\u2019_])\d{3}(\1\d{3})*")


@dataclass(frozen=True)
class PromptList:
    name: str
    prompts: tuple[str, ...]
    seeds: tuple[int, ...]


def read_prompt_list(path: Path) -> PromptList:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise CCEError(f"{path} is larger than {MAX_BYTES // 10**6} MB.")
    text = read_text(path)
    for separator in SEPARATORS:
        rows = _rows(text, separator, path)
        if header := _find_header(rows):
            return _read_body(path, header, rows)
    raise CCEError(
        f"{path} has no header row with a `prompt` column and an `evaluation_seed`, `sd_seed` or `seed` column."
    )


def _rows(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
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


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]


def _find_header(rows: Iterator[tuple[int, list[str]]]) -> list[str] | None:
    for _, (_, cells) in zip(range(MAX_TITLE_ROWS), rows, strict=False):
        names = _column_names(cells)
        if set(names) & set(PROMPT_COLUMNS) and set(names) & set(SEED_COLUMNS):
            return names
    return None


def _read_body(path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]]) -> PromptList:
    prompt_at, seed_at = (_column(path, header, names) for names in (PROMPT_COLUMNS, SEED_COLUMNS))
    width = max(index for index, name in enumerate(header) if name) + 1
    prompts, seeds = [], []
    for line, cells in rows:
        where = f"{path}, line {line}"
        if _column_names(cells) == header:
            continue  # two tables pasted together
        if any(cells[width:]):
            raise CCEError(f"{where} has more cells than the header. Put a prompt that holds the separator in quotes.")
        cells += [""] * width
        if not 0 < len(cells[prompt_at]) <= MAX_TEXT:
            raise CCEError(f"{where} needs a prompt of 1 to {MAX_TEXT:,} characters.")
        prompts.append(cells[prompt_at])
        seeds.append(parse_seed(cells[seed_at], where))
        if len(prompts) > MAX_COUNT:
            raise CCEError(f"{path} has more than {MAX_COUNT:,} prompts.")
    if not prompts:
        raise CCEError(f"{path} has a header but no prompts.")
    return PromptList(path.name, tuple(prompts), tuple(seeds))


def _column(path: Path, header: list[str], names: tuple[str, ...]) -> int:
    name = next(name for name in names if name in header)
    if header.count(name) > 1:
        raise CCEError(f"{path} has two {name} columns. Keep one.")
    return header.index(name)


def parse_seed(cell: str, where: str) -> int:
    """A seed is a whole number, so a mark inside it can only group thousands or come before zeros."""
    text = cell.removeprefix("'").removeprefix("+")
    readings = set()
    if GROUPED.fullmatch(text):
        readings.add(re.sub(r"\D", "", text))
    if (decimal := re.fullmatch(r"(.+?)([.,])0+", text)) and decimal[2] not in decimal[1]:
        text = re.sub(r"\D", "", decimal[1]) if GROUPED.fullmatch(decimal[1]) else decimal[1]
    if re.fullmatch(r"\d{1,30}", text):
        readings.add(text)
    seeds = sorted({int(reading) for reading in readings if len(reading) <= 30})
    if len(seeds) > 1:
        raise CCEError(f"{where}: the seed {cell} could be {seeds[0]} or {seeds[1]}. Write it in plain digits.")
    if not seeds or seeds[0] > MAX_SEED:
        hint = " A spreadsheet has rounded it; format the column as text." if re.search(r"\d[eE][+-]?\d", cell) else ""
        raise CCEError(f"{where}: the seed {cell[:40]!r} is not a whole number from 0 to {MAX_SEED}.{hint}")
    return seeds[0]
