"""Whether a user's own modules can be tested as they are."""

import torch
from torch import Tensor

from ..core.errors import CCEError, CopyError
from .backbone import Backbone
from .soundness import BATCH_TOLERANCE, at_small_size

# For batches of one size, which run the same kernels. It must be small, since a prompt changes a prediction by little.
LEAST_TOLERANCE = 0.004  # a card may compute even fp32 with 10 bits
TIMES = (0.95, 0.5)


def require_rowwise(backbone: Backbone, prompt: str) -> None:
    """CCE's batches are not diffusers' [negative, prompt], and its passes do not follow one another as steps do."""
    if not backbone.is_live:
        return
    together, again = (_predictions(backbone, ["", prompt], TIMES) for _ in range(2))
    swapped = _predictions(backbone, [prompt, ""], TIMES[::-1]).flip(0, 1)
    try:
        alone = torch.cat([_predictions(backbone, [text], TIMES) for text in ("", prompt)], 1)
    except (ValueError, IndexError):  # as from unpacking the two halves of a batch of one
        alone = torch.zeros_like(together)
    tolerances = [(again, _rounding(backbone)), (swapped, _rounding(backbone)), (alone, BATCH_TOLERANCE)]
    if any(_differ(together, other, tolerance) for other, tolerance in tolerances):
        raise CCEError(
            f"What {backbone.checkpoint.name} predicts depends on a prompt's place in the batch, on earlier calls or "
            "on chance, so CCE's sampler would test another model than yours does. A hook that needs the guidance "
            "branch or the step belongs in a cce_engine.Defence."
        )


def require_faithful(copy: Backbone, original: Backbone, prompt: str) -> None:
    """A hook that knows its layers by identity does nothing in a copy, which would then lack the erasure."""
    if not original.is_live:
        return
    if _differ(_predictions(original, [prompt], TIMES), _predictions(copy, [prompt], TIMES), _rounding(copy)):
        raise CopyError("A copy of the model's modules predicts otherwise than they do. A hook may be tied to them.")


@torch.no_grad()
def _predictions(backbone: Backbone, prompts: list[str], times: tuple[float, ...]) -> Tensor:
    """[times, prompts, ...], all for one latent."""
    small = at_small_size(backbone)
    noisy, conditioning = small.starting_noise([0] * len(prompts)), small.condition(prompts)
    return torch.stack(
        [small.predict(noisy, t, conditioning) for t in torch.tensor(times, device=small.device).split(1)]
    )


def _rounding(backbone: Backbone) -> float:
    return max(LEAST_TOLERANCE, 4 * torch.finfo(backbone.dtype).eps)


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """False for what is not finite, which is another check's to report."""
    return bool((first - second).norm() > tolerance * first.norm())
