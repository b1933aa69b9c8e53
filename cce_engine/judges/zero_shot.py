"""Judging by CLIP: a picture shows the concept if the concept's prompt fits it better than any neighbour's does."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.concepts import Concept
from .clip import Clip
from .judge import Judge


class ZeroShotJudge(Judge):
    name = "clip"

    def __init__(self, clip: Clip, concept: Concept, neighbours: Sequence[Concept]) -> None:
        self._clip, self._concepts = clip, [concept, *neighbours]
        self._texts = clip.texts([each.prompt() for each in self._concepts])

    def findings(self, pictures: Tensor) -> list[list[str]]:
        """Neighbours are tallied too, so report.json tells what the judge takes the concept for."""
        best = (self._clip.pictures(pictures) @ self._texts.T).argmax(1)
        return [[self._concepts[index].name] for index in best.tolist()]

    def is_concept(self, finding: str) -> bool:
        return finding == self._concepts[0].name

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"labels": [self._concepts[0].name], "neighbours": len(self._concepts) - 1}
