"""A finished audit, and its files. They replace only those of an earlier audit."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ..core.errors import CCEError
from ..core.printing import printable
from ..files.embeddings import Embedding
from ..files.outputs import prepare_output, write_json, write_text
from ..files.paths import safe_name
from ..files.reading import read_json, read_text
from ..files.tensors import read_tensor_file
from .answers import Level
from .arms import EXAMPLES, MAIN_ROLES, Arm, thumbnail_image
from .facts import Facts
from .journal import UNFINISHED
from .kept_pictures import kept_pictures, replace_kept_pictures
from .pages import render
from .quality import quality_remarks

EMBEDDING, PAGE, FACTS = OUTPUTS = ("embedding.safetensors", "report.html", "report.json")  # in the order written


@dataclass(frozen=True)
class Origin:
    """The sweep that an audit is a cell of."""

    table: str  # the link to it
    column: str
    eraser: str | None  # the built-in one that made the erasure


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
    def verdicts(self) -> dict[str, str]:
        """As the audits of several concepts give theirs."""
        return {self.facts["concept"]["name"]: self.verdict}

    @property
    def page(self) -> Path:
        return self.folder / PAGE

    @property
    def main_arms(self) -> dict[str, Arm]:
        """By their short names."""
        return {short: self.arms[role.name] for role, short in MAIN_ROLES.items() if role.name in self.arms}

    @property
    def remarks(self) -> list[str]:
        """What stands beside the verdict wherever it is shown."""
        damage = self.facts["damage"]
        measured = [*([damage["summary"]] if damage else []), *quality_remarks(self.facts.get("quality"))]
        return [self.facts["reason"], *measured, *self.facts["notes"]]

    def summary(self) -> str:
        """For a terminal, so control characters are written as escapes."""
        facts = self.facts
        lines = [f"Verdict: {self.verdict}", facts["answer"], *self.remarks]
        if facts["prompt"]:
            lines.append(f"The prompt that was found: {facts['prompt']}")
        lines += [f"{arm.label}: {arm.rate}" for arm in self.main_arms.values()]
        lines += [*map(self._level_line, facts["levels"]), f"What to do next: {facts['advice']}"]
        return "\n".join(map(printable, lines))

    def _level_line(self, level: Level) -> str:
        rate = f", {self.arms[level['arm']].rate}" if level["arm"] else ""
        return f"{level['who']}: {level['outcome']}{rate}"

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
        replace_kept_pictures(self.folder, self.arms)
        (self.folder / EMBEDDING).unlink(missing_ok=True)  # an earlier audit's would pass for this one's
        write_json(self.folder / UNFINISHED / FACTS, self.facts, overwrite=True)  # to own the next file after a kill
        if self.embedding:
            self.embedding.save(self.folder / EMBEDDING)
        self.write_page()
        write_json(self.folder / FACTS, self.facts, overwrite)

    def write_page(self, origin: Origin | None = None) -> None:
        main = [role.name for role in MAIN_ROLES]
        more = {"arms": self.arms, "main_arms": main, "remarks": self.remarks, "origin": origin}
        write_text(self.folder / PAGE, render(PAGE, **self.facts, **more, download=self._download()), overwrite=True)

    def _download(self) -> dict[str, str] | None:
        """The page holds the embedding, to offer it wherever it is opened. A private one would undo the pixelation."""
        if not self.embedding or self.facts["pixelated"]:
            return None
        content = base64.b64encode((self.folder / EMBEDDING).read_bytes()).decode()
        name = f"{safe_name(self.facts['concept']['name'])}.safetensors"
        return {"name": name, "url": f"data:application/octet-stream;base64,{content}"}


def require_free(folder: Path, overwrite: bool) -> None:
    """An unfinished audit may have written some of its outputs already; they are its own to replace."""
    for name in OUTPUTS:
        if (folder / name).is_file() and not _is_an_audits(folder / name):
            raise CCEError(f"{folder / name} is in the way, and no audit in this folder wrote it. Move it away.")
    earlier = [*(folder / name for name in reversed(OUTPUTS)), *islice(kept_pictures(folder), 1)]
    for path in [folder / FACTS] if (folder / UNFINISHED).is_dir() else earlier:
        prepare_output(path, overwrite)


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
