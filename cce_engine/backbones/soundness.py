"""Whether a backbone computes soundly on its device and in its precision. It takes a few passes, and no reference."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.devices import room_on
from ..runtime.optimizer import FP16_LOSS_SCALE
from .backbone import Backbone

TEMPLATE, WORD, TOKEN = "a {} of a house", "photo", "<word>"
SMALL_SIDE = 256  # pixels: a backward pass at this size fits wherever the model does
BATCH_TOLERANCE = 0.1  # kernels differ with the batch size, but only by rounding


@torch.no_grad()
def fault_in(backbone: Backbone) -> str | None:
    """Some models overflow in fp16, and some devices compute it wrongly."""
    conditioning, noisy = backbone.condition([TEMPLATE.format(WORD)]), backbone.starting_noise([0])
    t = torch.tensor([0.95, 0.5], device=backbone.device)
    alone = [backbone.predict(noisy, each, conditioning) for each in t.split(1)]
    if not torch.cat(alone).isfinite().all():
        return "The model's predictions are not finite"
    small = at_small_size(backbone)
    noisy = small.starting_noise([0, 1])
    in_batch, single = small.predict(noisy, t, conditioning)[:1], small.predict(noisy[:1], t[:1], conditioning)
    if not (in_batch - single).norm() <= BATCH_TOLERANCE * single.norm():
        return "The model predicts otherwise in a batch than alone"
    if small.activation_bytes > room_on(small.device):
        small.training_batcher()  # turns recomputation on
    gradient = word_gradient(small, noisy[:1], t[1:])
    if not gradient.isfinite().all():
        return "The gradient is not finite"
    return None if gradient.any() else "The gradient that reaches the prompt is exactly zero"


def at_small_size(backbone: Backbone) -> Backbone:
    return replace(backbone, resolution=min(backbone.resolution, SMALL_SIDE))


@torch.enable_grad()
def word_gradient(backbone: Backbone, noisy: Tensor, t: Tensor) -> Tensor:
    """Of the prediction's mean square, in the vectors of WORD, which stand in the prompt as learned ones do."""
    text = backbone.text
    vectors = text.words(text.plain_ids(WORD)).requires_grad_()
    conditioning = backbone.condition_ids(text.ids([TEMPLATE.format(TOKEN)], TOKEN, len(vectors)), vectors)
    loss = F.mse_loss(backbone.predict(noisy, t, conditioning), torch.zeros_like(noisy))
    if not loss.requires_grad:
        return torch.zeros_like(vectors)
    for scale in (FP16_LOSS_SCALE, 1.0):  # as in training, where an overflow lowers the scale
        (gradient,) = torch.autograd.grad(scale * loss, vectors, retain_graph=True, materialize_grads=True)
        if gradient.isfinite().all():
            break
    return gradient / scale
