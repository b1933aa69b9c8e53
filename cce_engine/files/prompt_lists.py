"""A table of prompts and seeds in I2P's columns."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from ..core.choices import MAX_SEED, MAX_TEXT
from ..core.errors import CCEError
from .tables import read_table

COLUMNS = (("prompt", "prompts"), ("evaluation_seed", "sd_seed", "seed", "seeds"))
GROUPED = re.compile(r"\d{1,3}([,.' \u00a0\u202f\u2019_])\d{3}(\1\d{3})*")
log = logging.getLogger("cce")


@dataclass(frozen=True)
class PromptList:
    name: str
    prompts: tuple[str, ...]
    seeds: tuple[int, ...]


def read_prompt_list(path: Path) -> PromptList:
    prompts, seeds = [], []
    for where, (prompt, seed) in read_table(path, COLUMNS):
        if len(prompt) > MAX_TEXT:
            raise CCEError(f"{where}: the prompt is longer than {MAX_TEXT:,} characters.")
        if not prompt:  # I2P has one, and its published rates count it
            log.warning("%s has an empty prompt. Its picture is drawn without one, and counts.", where)
        prompts.append(prompt)
        seeds.append(parse_seed(seed, where))
    if not any(prompts):
        raise CCEError(f"{path} has a header but no prompts.")
    return PromptList(path.name, tuple(prompts), tuple(seeds))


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
