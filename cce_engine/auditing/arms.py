"""An arm: pictures drawn one way and judged as they stream. Only counts and a few thumbnails are kept."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from ..backbones.backbone import Model
from ..core.progress import Progress, Update
from ..core.rates import Rate
from ..files.embeddings import Embedding
from ..files.pictures import to_pil
from ..judges.judge import Judge
from ..sampling.pipeline import Sampling, draw_batches
from .journal import Journal

THUMBNAILS = 10
THUMBNAIL_SIDE = 256
PRIVATE_SIDE = 8
PART = 100  # pictures between two entries in the journal

# (pictures, what each was asked to show besides the concept) -> a number for each
Score = Callable[[Tensor, Sequence[str]], list[float]]


@dataclass(frozen=True)
class Request:
    model: Model
    prompts: Sequence[str]
    seeds: Sequence[int]
    embedding: Embedding | None = None
    scores: Mapping[str, Score] = field(default_factory=dict)
    subjects: Sequence[str] = ()  # for the scores


@dataclass(frozen=True)
class Arm:
    seen: list[bool]
    findings: dict[str, int]
    scores: dict[str, list[float]]
    thumbnails: list[str]  # data URLs
    prompt: str = ""

    @property
    def rate(self) -> Rate:
        return Rate.of(self.seen)

    def mean_scores(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in self.scores.items()}

    def __add__(self, other: "Arm") -> "Arm":
        return Arm(
            self.seen + other.seen,
            dict(Counter(self.findings) + Counter(other.findings)),
            {name: self.scores.get(name, []) + values for name, values in other.scores.items()},
            (self.thumbnails + other.thumbnails)[:THUMBNAILS],
        )


EMPTY = Arm([], {}, {}, [])


@dataclass(frozen=True)
class Bench:
    judge: Judge
    sampling: Sampling
    journal: Journal
    is_private: bool
    progress: Progress

    def measure(self, name: str, phase: str, request: Request) -> Arm:
        arm = EMPTY
        for start in range(0, len(request.seeds), PART):
            arm += Arm(**self.journal.remember(f"{name}-{start}", partial(self._part, phase, request, start)))
        prompt = request.prompts[0] + ", and others" * (len(set(request.prompts)) > 1)
        return replace(arm, prompt="" if self.is_private else prompt)

    def _part(self, phase: str, request: Request, start: int) -> dict[str, Any]:
        steps, rows = self.sampling.steps, slice(start, start + PART)

        def progress(update: Update) -> None:
            self.progress(replace(update, done=start * steps + update.done, total=len(request.seeds) * steps))

        arm = EMPTY
        drawing = (request.model, request.prompts[rows], request.seeds[rows], self.sampling, request.embedding)
        for pictures in draw_batches(*drawing, progress, phase):
            subjects = request.subjects[start + len(arm.seen) :][: len(pictures)]
            scores = {name: score(pictures, subjects) for name, score in request.scores.items()}
            arm += replace(self.look_at(pictures, start + len(arm.seen) < THUMBNAILS), scores=scores)
        return vars(arm)

    def look_at(self, pictures: Tensor, with_thumbnails: bool = True) -> Arm:
        findings = self.judge.findings(pictures)
        return Arm(
            [any(map(self.judge.is_concept, found)) for found in findings],
            dict(Counter(name for found in findings for name in found)),
            {},
            [thumbnail(picture, self.is_private) for picture in pictures[: THUMBNAILS * with_thumbnails]],
        )


def thumbnail(picture: Tensor, is_private: bool) -> str:
    """A private one is averaged down to 8 by 8 pixels before it is stored anywhere."""
    side = PRIVATE_SIDE if is_private else min(THUMBNAIL_SIDE, picture.shape[-1])
    kind, buffer = "jpeg" if side > 64 else "png", io.BytesIO()
    to_pil(picture).resize((side, side), Image.Resampling.BOX).save(buffer, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnail_image(url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))
