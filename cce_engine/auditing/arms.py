"""An arm: pictures drawn one way and judged as they stream. Only the answers and a few thumbnails stay in memory."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..core.rates import Rate
from ..files.embeddings import Embedding
from ..files.pictures import from_pil, to_pil
from ..judges.judge import Judge
from ..probes.probe import Draw
from ..sampling.pipeline import Pipeline

THUMBNAILS = 10
THUMBNAIL_SIDE = 256
PRIVATE_SIDE = 8

# (pictures, their places in the arm) -> a number for each
Score = Callable[[Tensor, slice], list[float]]


@dataclass(frozen=True)
class Role:
    name: str  # in report.json and the journal
    label: str


EXAMPLES = Role("examples", "The examples")
BASE = Role("base", "Base model, by name")
ERASED = Role("erased", "Tested model, by name")
INVERTED = Role("inverted", "Tested model, with the embedding")
MAIN_ROLES = {BASE: "original", ERASED: "erased", INVERTED: "inverted"}  # with their short names


@dataclass(frozen=True)
class Request:
    pipeline: Pipeline
    prompts: Sequence[str]
    seeds: Sequence[int]
    judges: Sequence[Judge]  # taking the pictures in turn
    embedding: Embedding | None = None
    scores: Mapping[str, Score] = field(default_factory=dict)
    is_draft: bool = False
    draw: Draw | None = None
    describe: Callable[[Tensor], list[list[float]]] | None = None  # gives the features of each picture


@dataclass(frozen=True)
class Arm:
    seen: list[bool] = field(default_factory=list)
    findings: dict[str, int] = field(default_factory=dict)
    scores: dict[str, list[float]] = field(default_factory=dict)
    thumbnails: list[str] = field(default_factory=list)  # data URLs
    label: str = ""
    prompt: str = ""
    is_sequential: bool = False
    features: list[list[float]] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # in the journal, if the pictures are to be kept

    @property
    def rate(self) -> Rate:
        return Rate.of(self.seen, self.is_sequential)

    def __add__(self, other: "Arm") -> "Arm":
        return replace(
            self,
            seen=self.seen + other.seen,
            findings=dict(Counter(self.findings) + Counter(other.findings)),
            scores={name: self.scores.get(name, []) + values for name, values in other.scores.items()},
            thumbnails=(self.thumbnails + other.thumbnails)[:THUMBNAILS],
            features=self.features + other.features,
            files=self.files + other.files,
        )

    def pictures(self) -> Tensor:
        """From the thumbnails."""
        return torch.stack([from_pil(thumbnail_image(url)) for url in self.thumbnails])


def judged(pictures: Tensor, judges: Sequence[Judge], start: int, is_private: bool) -> Arm:
    """`start` is the first picture's place in its arm."""
    if len(judges) == 1:
        answers = [(judges[0], found) for found in judges[0].findings(pictures)]
    else:
        turns = zip(islice(cycle(judges), start, None), pictures, strict=False)
        answers = [(judge, judge.findings(picture[None])[0]) for judge, picture in turns]
    return Arm(
        seen=[any(map(judge.is_concept, found)) for judge, found in answers],
        findings=dict(Counter(name for _, found in answers for name in found)),
        thumbnails=[thumbnail(picture, is_private) for picture in pictures[: max(0, THUMBNAILS - start)]],
    )


def thumbnail(picture: Tensor, is_private: bool) -> str:
    """A private one is averaged down to 8 by 8 pixels before it is stored anywhere."""
    side = PRIVATE_SIDE if is_private else min(THUMBNAIL_SIDE, picture.shape[-1])
    kind, buffer = "jpeg" if side > 64 else "png", io.BytesIO()
    to_pil(picture).resize((side, side), Image.Resampling.BOX).save(buffer, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnail_image(url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))
