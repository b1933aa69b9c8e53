"""Linear layers for networks too large to convert or copy. Each weight keeps its stored precision, even 8 bits, and
lies in main memory if the card is full. It is brought over and converted for each product, and again on the way back.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .devices import has_own_memory, room_on

KEPT_FREE = 6 * 10**9  # bytes of a card, for the small weights, the activations, the VAE and the judges


def placed(values: Tensor, scale: float, device: torch.device) -> nn.Parameter:
    """It shares the memory of `values` if they are where it goes."""
    is_full = has_own_memory(device) and room_on(device) - values.nbytes < KEPT_FREE
    values = values.to("cpu" if is_full else device)
    if values.is_inference():  # as a host's are. Autograd refuses those, but not a new tensor on their storage.
        layout = int(values.storage_offset()), values.shape, values.stride()
        values = torch.empty(0, dtype=values.dtype, device=values.device).set_(values.untyped_storage(), *layout)
    weight = nn.Parameter(values, requires_grad=False)
    vars(weight)["scale"] = scale
    return weight


def use_stored_layers(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = StoredLinear


class StoredLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            return F.linear(x, _converted(weight, x), bias)
        return _FrozenProduct.apply(x, weight, bias)


class _FrozenProduct(torch.autograd.Function):
    """Autograd's own product would keep every converted weight until the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return F.linear(x, _converted(weight, x), bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] @ _converted(context.weight, gradients[0]), None, None


def _converted(weight: Tensor, like: Tensor) -> Tensor:
    values, scale = weight.to(like.device).to(like.dtype), vars(weight).get("scale", 1)
    return values if scale == 1 else values * scale
