"""Receler (Huang et al. 2024): cross-attention's output a becomes a + up(GELU(down(a))), whatever the prompt."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from .added_layers import AddedLayers


class Receler(AddedLayers):
    def addition(self, weights: Mapping[str, Tensor], x: Tensor, output: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(output, weights["down.weight"], weights["down.bias"]))
        return F.linear(hidden, weights["up.weight"], weights["up.bias"])
