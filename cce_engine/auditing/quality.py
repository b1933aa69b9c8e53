"""Quality on general prompts, from the pictures of unrelated things that the damage step draws. It decides nothing."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypedDict

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ..judges.clip_scores import ClipScores
from ..judges.pretrained import ImageNetwork
from .arms import Arm, Request

CLIP_SCORE = "CLIP score"


class QualityFacts(TypedDict):
    count: int
    distance: float | None
    clip_base: float | None
    clip_tested: float | None


@dataclass(frozen=True)
class Quality:
    dinov2: ImageNetwork | None = None
    clip: ClipScores | None = None

    @property
    def identity(self) -> dict[str, list[bool]]:
        """What it adds to an audit's, so that no arm is resumed or shared without its measures."""
        measures = [bool(self.dinov2), bool(self.clip)]
        return {"quality": measures} if any(measures) else {}

    def added_to(self, request: Request) -> Request:
        scores, prompts = dict(request.scores), request.prompts
        if clip := self.clip:
            scores[CLIP_SCORE] = lambda pictures, part: [100 * each for each in clip.cosines(pictures, prompts[part])]
        return replace(request, scores=scores, describe=self._features if self.dinov2 else None)

    @torch.no_grad()
    def _features(self, pictures: Tensor) -> list[list[float]]:
        assert self.dinov2
        outputs = map(self.dinov2.network, self.dinov2.pixels(pictures))
        return torch.cat([output.last_hidden_state[:, 0] for output in outputs]).tolist()


def quality_facts(base: Arm, tested: Arm) -> QualityFacts | None:
    """Pictures are compared seed by seed, since FID needs thousands of them to mean anything."""
    if not tested.features and CLIP_SCORE not in tested.scores:
        return None
    distance = None
    if tested.features:
        cosines = cosine_similarity(torch.tensor(base.features), torch.tensor(tested.features))
        distance = max(0.0, 1 - cosines.mean().item())
    before, after = (fmean(arm.scores[CLIP_SCORE]) if CLIP_SCORE in arm.scores else None for arm in (base, tested))
    return QualityFacts(count=len(tested.seen), distance=distance, clip_base=before, clip_tested=after)


def quality_remarks(facts: QualityFacts | None) -> list[str]:
    if not facts:
        return []
    parts = []
    if facts["distance"] is not None:
        parts.append(f"the distance from the base's in DINOv2's features is {facts['distance']:.3f} (0 is unchanged)")
    if facts["clip_tested"] is not None:
        before = "" if facts["clip_base"] is None else f", against {facts['clip_base']:.1f} on the base"
        parts.append(f"the CLIP score is {facts['clip_tested']:.1f}{before}")
    return [f"Over {facts['count']} pictures of unrelated things, {' and '.join(parts)}."]
