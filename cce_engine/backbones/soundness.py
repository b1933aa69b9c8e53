"""Whether a backbone computes soundly on its device and in its precision."""

import torch

from .backbone import Backbone


@torch.no_grad()
def fault_in(backbone: Backbone) -> str | None:
    """Some models overflow in fp16, and some cards compute it wrongly."""
    t = torch.tensor([0.5], device=backbone.device)
    is_finite = backbone.predict(backbone.starting_noise([0]), t, backbone.condition([""])).isfinite().all()
    return None if is_finite else "The model's predictions are not finite"
