"""A finished audit, and its three files. They replace only those of an earlier audit."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ..core.errors import CCEError
from ..files.embeddings import Embedding
from ..files.outputs import prepare_output, write_json, write_text
from ..files.reading import read_json, read_text
from ..files.tensors import read_tensor_file
from .arms import EXAMPLES, MAIN_ROLES, Arm, thumbnail_image
from .facts import Facts
from .journal import UNFINISHED
from .pages import render

EMBEDDING, PAGE, FACTS = OUTPUTS = ("embedding.safetensors", "report.html", "report.json")  # in the order written


@dataclass(frozen=True)
class Report:
    facts: Facts
    arms: dict[str, Arm]
    embedding: Embedding | None  # None where no search was needed
    folder: Path

    @property
    def verdict(self) -> str:
        return self.facts["verdict"]

    @property
    def main_arms(self) -> dict[str, Arm]:
        """By their short names."""
        return {short: self.arms[role.name] for role, short in MAIN_ROLES.items() if role.name in self.arms}

    @property
    def remarks(self) -> list[str]:
        """What stands beside the verdict wherever it is shown."""
        damage = self.facts["damage"]
        return [self.facts["reason"], *([damage["summary"]] if damage else []), *self.facts["notes"]]

    def summary(self) -> str:
        rates = [f"{arm.label}: {arm.rate}" for arm in self.main_arms.values()]
        return "\n".join([f"Verdict: {self.verdict}", *self.remarks, *rates])

    def grid(self, side: int = 96, margin: int = 120) -> Image.Image:
        """The main arms' first pictures, one seed a column."""
        arms = self.main_arms or {EXAMPLES.name: self.arms[EXAMPLES.name]}
        columns = min(len(arm.thumbnails) for arm in arms.values())
        grid = Image.new("RGB", (margin + side * columns, side * len(arms)), "white")
        for index, (label, arm) in enumerate(arms.items()):
            text = f"{label}\n{arm.rate.value:.0%}"
            ImageDraw.Draw(grid).text((10, index * side + 22), text, "black", ImageFont.load_default(22))
            for column, url in enumerate(arm.thumbnails[:columns]):
                grid.paste(thumbnail_image(url).resize((side, side)), (margin + column * side, index * side))
        return grid

    def write(self, overwrite: bool) -> None:
        require_free(self.folder, overwrite)  # another run may have finished here in the meantime
        main = [role.name for role in MAIN_ROLES]
        page = render("report.html", **self.facts, arms=self.arms, main_arms=main, remarks=self.remarks)
        (self.folder / EMBEDDING).unlink(missing_ok=True)  # an earlier audit's would pass for this one's
        write_json(self.folder / UNFINISHED / FACTS, self.facts, overwrite=True)  # to own the next file after a kill
        if self.embedding:
            self.embedding.save(self.folder / EMBEDDING)
        write_text(self.folder / PAGE, page, overwrite=True)
        write_json(self.folder / FACTS, self.facts, overwrite)


def require_free(folder: Path, overwrite: bool) -> None:
    """An unfinished audit may have written some of its outputs already; they are its own to replace."""
    for name in OUTPUTS:
        if (folder / name).is_file() and not _is_an_audits(folder / name):
            raise CCEError(f"{folder / name} is in the way, and no audit in this folder wrote it. Move it away.")
    for name in [FACTS] if (folder / UNFINISHED).is_dir() else reversed(OUTPUTS):
        prepare_output(folder / name, overwrite)


def _is_an_audits(path: Path) -> bool:
    with suppress(CCEError):
        if path.name == PAGE:
            return "(CCE audit)</title>" in read_text(path)
        if path.name == FACTS:
            return {"cce_version", "verdict"} <= read_json(path).keys()
        reports = (path.with_name(FACTS), path.parent / UNFINISHED / FACTS)
        searches = [read_json(report).get("search") or {} for report in reports if report.is_file()]
        results = [attempt["result"] for search in searches for attempt in search.get("attempts", [])]
        return read_tensor_file(path).record().get("result") in results
    return False
