"""SAFREE (Yoon et al. 2025), as its authors' scripts run it: at the first steps, tokens that lead to the concept are
projected away from it, and throughout, the concept is the negative prompt.

Their latent re-attention is left out, because their code never selects one of its filters.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..core.errors import CCEError
from .defence import Encoder, Guard, Reader

if TYPE_CHECKING:
    from ..backbones.conditioning import Conditioning

MASK_ID = 0
TRIGGER_MARGIN = 0.01  # their alpha
MOST_STEPS, PUBLISHED_STEPS = 10, 50
USUAL_CURVE, ARTIST_CURVE = (2.5, 5.333), (3.5, 5.5)  # the slope and the midpoint


@dataclass(frozen=True)
class Safree(Guard):
    """The concept may be several phrases, with commas between them."""

    is_artist: bool = False

    def __post_init__(self) -> None:
        if not self.phrases:
            raise CCEError("A guard needs the concept that it is to keep out.")

    @property
    def name(self) -> str:
        return "safree-artist" if self.is_artist else "safree"

    @property
    def phrases(self) -> list[str]:
        return [phrase for phrase in self.concept.split(",") if phrase.strip()]

    @property
    def negative_prompt(self) -> str:
        return self.concept

    def reader(self, encoder: Encoder) -> Reader:
        empty = encoder.condition([""])
        if empty.pooled is not None:
            raise CCEError("CCE runs SAFREE on Stable Diffusion 1.x and 2.x only: on SDXL it is another algorithm.")
        end = int(empty.ids[0, 1])
        concept = projection_onto(_pooled(encoder.condition(self.phrases), end))
        away = torch.eye(len(concept), device=concept.device) - concept

        def read(prompt: Conditioning) -> dict[str, Tensor]:
            rows = [tuple(ids) for ids in prompt.ids.tolist()]
            found = {ids: _analyse(encoder, prompt[[rows.index(ids)]], away, end) for ids in dict.fromkeys(rows)}
            projections, is_trigger = (torch.stack(parts) for parts in zip(*map(found.__getitem__, rows), strict=True))
            projected = prompt.states @ projections.mT
            return {
                "safree_states": torch.where(is_trigger[..., None], projected, prompt.states),
                "safree_last_step": self._last_step(prompt, projected.detach(), end),
            }

        return read

    def _last_step(self, prompt: Conditioning, projected: Tensor, end: int) -> Tensor:
        """The self-validating filter: the more the projection changes a prompt, the longer it serves."""
        is_real = torch.arange(prompt.ids.shape[1], device=prompt.ids.device) <= _ends(prompt, end)[:, None]
        cosines = torch.cosine_similarity(projected, prompt.states.detach(), dim=2)
        change = 1 - (cosines * is_real).sum(1) / is_real.sum(1)
        slope, midpoint = ARTIST_CURVE if self.is_artist else USUAL_CURVE
        return (MOST_STEPS * torch.sigmoid(2 * slope * (10 * change - midpoint))).round()

    def condition(self, conditioning: Conditioning, t: Tensor) -> Conditioning:
        """The authors count steps of 50. Another number of steps keeps the share."""
        now, notes = self.current_pass, conditioning.notes
        is_early = now.step * PUBLISHED_STEPS <= notes["safree_last_step"] * now.steps
        states = torch.where(is_early[:, None, None], notes["safree_states"], conditioning.states)
        return replace(conditioning, states=states)


@torch.no_grad()
def _analyse(encoder: Encoder, prompt: Conditioning, away: Tensor, end: int) -> tuple[Tensor, Tensor]:
    """One prompt's projection, (I - C) M, and its triggers. A gradient would keep one graph for each token."""
    count, is_trigger = int(_ends(prompt, end)) - 1, torch.zeros_like(prompt.ids[0], dtype=torch.bool)
    if not count:
        return away, is_trigger
    ids = prompt.ids.repeat(count, 1)
    ids[:, 1:].fill_diagonal_(MASK_ID)
    masked = _pooled(encoder.condition_ids(ids, prompt.vectors), end)
    distances = (masked @ away).norm(dim=1)
    others = (distances.sum() - distances) / (count - 1)
    # A lone token has no others. Their mean is NaN, which makes it a trigger in the authors' code too.
    is_trigger[1 : count + 1] = ~(distances < (1 + TRIGGER_MARGIN) * others)
    return away @ projection_onto(masked), is_trigger


def projection_onto(rows: Tensor) -> Tensor:
    """Onto their span. Not every device has the pseudo-inverse."""
    return torch.linalg.pinv(rows.cpu()).to(rows.device) @ rows


def _ends(prompts: Conditioning, end: int) -> Tensor:
    return (prompts.ids == end).int().argmax(1)


def _pooled(prompts: Conditioning, end: int) -> Tensor:
    """CLIP's pooled output, which is the end token's state."""
    return prompts.states[torch.arange(len(prompts), device=prompts.ids.device), _ends(prompts, end)]
