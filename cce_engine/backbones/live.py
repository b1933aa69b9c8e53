"""Whether a user's own modules can be tested as they are."""

import torch
from torch import Tensor

from ..core.errors import CCEError, CopyError
from .backbone import Backbone
from .soundness import BATCH_TOLERANCE, at_small_size

FP32_TOLERANCE = 0.01  # a card may compute it with 10 bits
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
    if not all(_are_alike(backbone, together, other) for other in (again, swapped, alone)):
        raise CCEError(
            f"What {backbone.checkpoint.name} predicts depends on a prompt's place in the batch, on earlier calls or "
            "on chance, so CCE's sampler would test another model than yours does. A hook that needs the guidance "
            "branch or the step belongs in a cce_engine.Defence."
        )


def require_faithful(copy: Backbone, original: Backbone, prompt: str) -> None:
    """A hook that knows its layers by identity does nothing in a copy, which would then lack the erasure."""
    if original.is_live and not _are_alike(copy, *(_predictions(each, [prompt], TIMES) for each in (original, copy))):
        raise CopyError("A copy of the model's modules predicts otherwise than they do. A hook may be tied to them.")


@torch.no_grad()
def _predictions(backbone: Backbone, prompts: list[str], times: tuple[float, ...]) -> Tensor:
    """[times, prompts, ...], all for one latent."""
    small = at_small_size(backbone)
    noisy, conditioning = small.starting_noise([0] * len(prompts)), small.condition(prompts)
    return torch.stack(
        [small.predict(noisy, t, conditioning) for t in torch.tensor(times, device=small.device).split(1)]
    )


def _are_alike(backbone: Backbone, first: Tensor, second: Tensor) -> bool:
    tolerance = FP32_TOLERANCE if backbone.dtype == torch.float32 else BATCH_TOLERANCE
    return not (first - second).norm() > tolerance * first.norm()  # what is not finite is another check's to report
