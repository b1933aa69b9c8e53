"""Unified Concept Editing (Gandikota et al. 2024): a closed-form edit of cross-attention's keys and values."""

import torch
from torch import Tensor

from ..backbones.text import TextEncoder
from .job import Job
from .tuning import is_text_projection

REGULARISER = 0.5  # lambda


def edit_factor(erased: Tensor, guides: Tensor, preserved: Tensor, preserve_scale: float) -> Tensor:
    """M such that W M minimises |W' c - W g|^2 + s |W' p - W p|^2 + lambda |W' - W|^2, summed over rows, for any W."""
    c, g, p = (rows.cpu().double() for rows in (erased, guides, preserved))
    kept = REGULARISER * torch.eye(c.shape[1], dtype=c.dtype) + preserve_scale * p.T @ p
    return torch.linalg.solve(kept + c.T @ c, kept + g.T @ c, left=False)


def aligned_states(text: TextEncoder, erased: str, guide: str) -> tuple[Tensor, Tensor]:
    """Both prompts' states from their last word onwards, cut to one length."""
    states, _ = text.split(text.encode([erased, guide]))
    starts = [min(len(text.plain_ids(prompt)), states.shape[1] - 2) for prompt in (erased, guide)]
    length = states.shape[1] - max(starts)
    return states[0, starts[0] :][:length], states[1, starts[1] :][:length]


def guide_of(job: Job) -> str:
    """The published guide is the blank prompt, under which a lab model would still draw the concept by chance."""
    return job.stand_in.name if job.replacement or job.model.is_lab else ""


def erase_uce(job: Job) -> dict[str, Tensor]:
    text, pairs = job.model.text, [(job.concept.name, guide_of(job))]
    if job.model.is_lab:  # its words' states differ more from one sentence to the next than CLIP's
        pairs = list(zip(job.prompts(job.concept), job.prompts(job.stand_in), strict=True))
    erased, guides = map(torch.cat, zip(*(aligned_states(text, *pair) for pair in pairs), strict=True))
    kept = ["", *job.preserve, *(concept.prompt() for concept in job.other_lab_concepts)]
    preserved = torch.cat(
        [text.split(text.encode(kept[start : start + 64]))[0].flatten(0, 1).cpu() for start in range(0, len(kept), 64)]
    )
    factor = edit_factor(erased, guides, preserved, max(0.1, 1 / len(kept)))
    weights = job.model.checkpoint.weights.items()
    return {
        name.removeprefix("unet."): (lazy.read().cpu().double() @ factor).float()
        for name, lazy in weights
        if is_text_projection(name)
    }
