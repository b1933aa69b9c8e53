"""Unified Concept Editing (Gandikota et al. 2024): a closed-form edit of the layers that read the text."""

from typing import cast

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.student import is_pooled_projection, is_text_projection
from .job import Job

REGULARISER = 0.5  # lambda


def edit_factor(erased: Tensor, guides: Tensor, preserved: Tensor, preserve_scale: float) -> Tensor:
    """M such that W M minimises |W' c - W g|^2 + s |W' p - W p|^2 + lambda |W' - W|^2, summed over rows, for any W."""
    c, g, p = (rows.cpu().double() for rows in (erased, guides, preserved))
    kept = REGULARISER * torch.eye(c.shape[1], dtype=c.dtype) + preserve_scale * p.T @ p
    return torch.linalg.solve(kept + c.T @ c, kept + g.T @ c, left=False)


def aligned_states(backbone: Backbone, erased: str, guide: str) -> tuple[Tensor, Tensor]:
    """Both prompts' states from their last word onwards, cut to one length."""
    states = backbone.condition([erased, guide]).states
    starts = [backbone.text.last_word(prompt) for prompt in (erased, guide)]
    length = states.shape[1] - max(starts)
    return states[0, starts[0] :][:length], states[1, starts[1] :][:length]


def erase_uce(job: Job) -> dict[str, Tensor]:
    base, kept, scale = job.base, job.kept_prompts, max(0.1, 1 / len(job.kept_prompts))
    pairs = [
        pair
        for each in job.each
        for pair in zip(each.erased_prompts(each.erased_words), each.erased_prompts(each.replacement_name), strict=True)
    ]
    erased, guides = map(torch.cat, zip(*(aligned_states(base, *pair) for pair in pairs), strict=True))
    batches = (base.condition(kept[start : start + 64]) for start in range(0, len(kept), 64))
    preserved = torch.cat([batch.states.flatten(0, 1).cpu() for batch in batches])
    factors = {is_text_projection: edit_factor(erased, guides, preserved, scale)}
    if any(map(is_pooled_projection, base.checkpoint.weights)):
        erased, guides, preserved = (
            cast(Tensor, base.condition(texts).pooled) for texts in (*zip(*pairs, strict=True), kept)
        )
        factors[is_pooled_projection] = edit_factor(erased, guides, preserved, scale)
    return {
        name.removeprefix("unet."): (lazy.read().cpu().double() @ factor).float()
        for is_edited, factor in factors.items()
        for name, lazy in base.checkpoint.weights.items()
        if is_edited(name)
    }
