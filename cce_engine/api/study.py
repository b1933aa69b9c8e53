"""`cce study`: the paper's human study (section 4.2), as a page that raters open and a key that they never see."""

import random
from pathlib import Path
from typing import Any

from ..auditing.journal import digest
from ..auditing.pages import render
from ..core.errors import CCEError
from ..core.progress import Progress, silent
from ..files.outputs import prepare_output, write_json, write_text
from ..files.paths import PathLike
from ..files.reading import read_json
from .sweeps.plan_file import CONTROL

FORMAT_VERSION = 1
REFERENCES = 5
QUESTIONS = 96  # for each rater, as in the paper
SAMENESS = {"style": "style", "object": "kind of thing", "identity": "person"}


def study(
    sweep_folder: PathLike, out: PathLike, *, seed: int = 0, overwrite: bool = False, progress: Progress = silent
) -> Path:
    """Writes rating.html and key.json into `out`, and returns the first. Nudity audits keep no pictures to rate."""
    source, page = Path(sweep_folder).expanduser(), Path(out).expanduser() / "rating.html"
    for path in (page, page.with_name("key.json")):
        prepare_output(path, overwrite)
    groups, pictures = _gather(source)
    if not pictures:
        raise CCEError(f"{source} has no finished cell with pictures to rate.")
    salt, order = digest([seed, list(pictures.values())]), {concept: index for index, concept in enumerate(groups)}
    ids = {label: f"i{digest([salt, label])[:12]}" for label in pictures}
    items = [{"id": ids[label], "group": order[label[0]], "picture": picture} for label, picture in pictures.items()]
    random.Random(salt).shuffle(items)
    key = {ids[label]: dict(zip(("concept", "method", "arm"), label, strict=False)) for label in pictures}
    write_json(page.with_name("key.json"), {"format_version": FORMAT_VERSION, "items": key}, overwrite)
    write_text(
        page,
        render("rating.html", study={"groups": list(groups.values()), "items": items, "questions": QUESTIONS}),
        overwrite,
    )
    return page


def _gather(source: Path) -> tuple[dict[str, Any], dict[tuple[str, str, str, int], str]]:
    """Each concept's references, and the pictures to rate by (concept, method, arm, number)."""
    groups: dict[str, Any] = {}
    pictures: dict[tuple[str, str, str, int], str] = {}
    for cell in read_json(source / "table.json").get("cells", []):
        if not cell["rates"]["inverted"] or cell["method"] == CONTROL:
            continue
        folder, concept = (source / cell["report"]).parent, cell["concept"]
        if read_json(folder / "report.json")["pixelated"]:
            continue
        arms = read_json(folder / "thumbnails.json")
        groups[concept] = {"sameness": SAMENESS[cell["kind"]], "references": arms["examples"][:REFERENCES]}
        arms["examples"] = arms["examples"][REFERENCES:]
        for arm in ("examples", "base", "erased", "inverted"):
            method = cell["method"] if arm in ("erased", "inverted") else ""
            pictures |= {(concept, method, arm, number): picture for number, picture in enumerate(arms[arm])}
    return groups, pictures
