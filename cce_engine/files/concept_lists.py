"""A list of concepts: one a line, or a table with a concept column and perhaps a kind."""

import re
from pathlib import Path

from ..core.errors import CCEError, require_choice
from ..core.templates import KINDS
from .reading import read_text
from .tables import SEPARATORS, NoHeaderError, read_table

CONCEPT, KIND = ("concept", "concepts", "name"), ("kind", "type")
BULLET = re.compile(r"^([-*\u2022]|\d+[.)])\s+")


def read_concept_list(path: Path) -> list[str]:
    """As `--concept` takes them."""
    for read in (_with_kinds, _in_one_column, _in_lines):
        try:
            concepts = [text for text in read(path) if text]
        except NoHeaderError:
            continue
        if concepts:
            return concepts
        break
    raise CCEError(f"{path} names no concept.")


def _with_kinds(path: Path) -> list[str]:
    rows = [(where, name, kind.lower()) for where, (name, kind) in read_table(path, (CONCEPT, KIND)) if name]
    for where, _, kind in rows:
        require_choice(f"kind of concept in {where}:", kind or KINDS[0], KINDS)
    return [f"{kind}:{name}" if kind else name for _, name, kind in rows]


def _in_one_column(path: Path) -> list[str]:
    return [name for _, (name,) in read_table(path, (CONCEPT,))]


def _in_lines(path: Path) -> list[str]:
    concepts = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        text = BULLET.sub("", line.strip().strip(SEPARATORS).strip())
        if text.startswith("#") or text.endswith(":"):  # a comment or a title
            continue
        if quoted := re.fullmatch(r'"([^"]*)"', text):
            text = quoted[1]
        elif set(text) & set(SEPARATORS):
            raise CCEError(
                f"{path}, line {number}: {text[:60]!r} may be one concept or several. Put each on its own line, "
                "or this one in quotes."
            )
        concepts.append(" ".join(text.split()))
    return concepts
