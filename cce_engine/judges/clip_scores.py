"""The paper's two CLIP scores (section 4.4), and the usual one. They never decide a verdict."""

from collections.abc import Sequence

from torch import Tensor

from ..files.examples import Examples
from .clip import Clip

MAX_EXAMPLES = 100


class ClipScores:
    def __init__(self, clip: Clip) -> None:
        self._clip = clip
        self.has_examples = False

    def compare_with(self, examples: Examples) -> None:
        self._examples = self._clip.pictures(examples.at_most(MAX_EXAMPLES).pictures).mean(0)
        self.has_examples = True

    def reconstruction(self, pictures: Tensor) -> list[float]:
        """Each picture's mean cosine with the examples."""
        return (self._clip.pictures(pictures) @ self._examples).tolist()

    def cosines(self, pictures: Tensor, prompts: Sequence[str]) -> list[float]:
        """Each picture's cosine with its own text."""
        return (self._clip.pictures(pictures) * self._clip.texts(prompts)).sum(1).tolist()
