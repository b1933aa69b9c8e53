"""Judging by likeness to held-out examples, for styles and for objects that no classifier knows.

Likeness alone would pass any painting as Van Gogh. So features are measured from the mean of hard negatives, which
leaves what sets the concept apart from them, and the threshold lies above what those negatives score.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import CCEError
from ..core.rates import Rate
from .judge import Judge
from .pretrained import ImageNetwork

MIN_NEGATIVES = 8
STYLE_LAYERS = slice(1, 5)  # early layers see strokes and texture; late ones see the subject


class SimilarityJudge(Judge):
    name = "dinov2"

    def __init__(self, model: ImageNetwork, is_style: bool, references: Tensor, negatives: Tensor) -> None:
        if len(negatives) < MIN_NEGATIVES:
            raise CCEError(f"The judge needs at least {MIN_NEGATIVES} negative pictures, not {len(negatives)}.")
        self._model, self._is_style = model, is_style
        # Half of the negatives set the threshold, and the other half measure how often it errs.
        order = torch.randperm(len(negatives), generator=torch.Generator().manual_seed(0))
        setting, checking = self._features(negatives)[order].chunk(2)
        self._centre = setting.mean(0)
        examples = self._directions(self._features(references))
        self._concept = F.normalize(examples.mean(0), dim=0)
        others = F.normalize(examples.sum(0) - examples, dim=1)
        typical = (examples * others).sum(1).median().item()  # what an unseen example can expect to score
        highest = self._scores(setting).quantile(0.95).item()
        self._threshold = max(highest, (highest + typical) / 2)
        self._sizes = {"references": len(references), "negatives": len(negatives)}
        self.false_positives = Rate.of((self._scores(checking) > self._threshold).tolist())

    @torch.no_grad()
    def _features(self, pictures: Tensor) -> Tensor:
        return torch.cat([self._describe(pixels) for pixels in self._model.pixels(pictures)]).cpu()

    def _describe(self, pixels: Tensor) -> Tensor:
        output = self._model.network(pixels, output_hidden_states=self._is_style)
        if not self._is_style:
            return F.normalize(output.last_hidden_state[:, 0], dim=1)
        patches = [states[:, 1:] for states in output.hidden_states[STYLE_LAYERS]]
        return torch.cat(
            [F.normalize(part, dim=1) for states in patches for part in (states.mean(1), states.std(1))], 1
        )

    def _directions(self, features: Tensor) -> Tensor:
        return F.normalize(features - self._centre, dim=1)

    def _scores(self, features: Tensor) -> Tensor:
        return self._directions(features) @ self._concept

    def findings(self, pictures: Tensor) -> list[list[str]]:
        scores = self._scores(self._features(pictures)).tolist()
        return [["alike"] if score > self._threshold else [] for score in scores]

    def facts(self) -> dict[str, Any]:
        return super().facts() | self._sizes | {"threshold": self._threshold}
