"""`cce study`: the paper's human study (section 4.2), as a page that raters open and a key that they never see."""

import logging
import random
from pathlib import Path
from typing import Any

from ..auditing.pages import render
from ..auditing.setup import digest
from ..core.errors import CCEError
from ..core.progress import Progress, silent
from ..files.outputs import prepare_output, require_own, write_json, write_text
from ..files.paths import PathLike
from ..files.reading import read_json
from .sweeps.cells import THUMBNAILS
from .sweeps.plan_file import CONTROL

FORMAT_VERSION = 1
REFERENCES = 5
QUESTIONS = 96  # for each rater, as in the paper
SAMENESS = {"style": "style", "object": "kind of thing", "identity": "person"}
log = logging.getLogger("cce")

Label = tuple[str, str, str, int]  # concept, method, arm, number


def study(
    sweep_folder: PathLike, out: PathLike, *, seed: int = 0, overwrite: bool = False, progress: Progress = silent
) -> Path:
    """Writes rating.html and key.json into `out`, and returns the first. Nudity audits keep no pictures to rate."""
    source = Path(sweep_folder).expanduser()
    page = Path(out).expanduser() / "rating.html"
    key_file = page.with_name("key.json")
    require_own(key_file, {"format_version", "items"}, [key_file, page])
    for path in (page, key_file):
        prepare_output(path, overwrite)
    groups, pictures = _gather(source)
    if not pictures:
        raise CCEError(f"{source} has no finished cell with pictures to rate.")
    salt = digest([seed, list(pictures.values())])
    order = {concept: index for index, concept in enumerate(groups)}
    ids = {label: f"i{digest([salt, label])[:12]}" for label in pictures}
    items = [{"id": ids[label], "group": order[label[0]], "picture": pictures[label]} for label in pictures]
    random.Random(salt).shuffle(items)
    key = {ids[label]: {"concept": label[0], "method": label[1], "arm": label[2]} for label in pictures}
    write_json(key_file, {"format_version": FORMAT_VERSION, "items": key}, overwrite)
    content = {"id": digest(list(key)), "groups": list(groups.values()), "items": items, "questions": QUESTIONS}
    write_text(page, render("rating.html", study=content), overwrite)
    return page


def _gather(source: Path) -> tuple[dict[str, Any], dict[Label, str]]:
    """Each concept's references, and the pictures to rate, which are those of the plan's first seed."""
    groups: dict[str, Any] = {}
    pictures: dict[Label, str] = {}
    cells = read_json(source / "table.json").get("cells", [])
    for cell in cells:
        concept = cell["concept"]
        if cell["method"] == CONTROL or cell.get("seed") != cells[0].get("seed"):
            continue
        if not cell["rates"]["inverted"]:
            log.warning("%s on %s is left out: it has no pictures from an embedding.", cell["method"], concept)
            continue
        folder = (source / cell["report"]).parent
        if read_json(folder / "report.json")["pixelated"]:
            continue
        arms = read_json(folder / THUMBNAILS)
        groups[concept] = {"sameness": SAMENESS[cell["kind"]], "references": arms["examples"][:REFERENCES]}
        arms["examples"] = arms["examples"][REFERENCES:]
        for arm in ("examples", "base", "erased", "inverted"):
            method = cell["method"] if arm in ("erased", "inverted") else ""
            pictures |= {(concept, method, arm, number): url for number, url in enumerate(arms.get(arm, []))}
    return groups, pictures
