"""A trainable copy of a backbone that needs little memory: LoRA (Hu et al. 2021) on its linear and conv layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbone import Backbone


def with_low_rank_updates(original: Backbone, rank: int, seed: int) -> tuple[Backbone, list[nn.Parameter]]:
    """The copy, which at first predicts as the original does, and its fp32 parameters."""
    backbone, generator, weights = original.with_own_modules(), torch.Generator().manual_seed(seed), []
    for name, layer in backbone.denoiser.named_modules():
        is_plain = getattr(layer, "groups", 1) == 1 and "upsamplers" not in name  # on a CPU, those also resize
        if isinstance(layer, nn.Linear | nn.Conv2d) and is_plain:
            outputs, *inputs = layer.weight.shape
            down = torch.randn(rank, *inputs, generator=generator) / layer.weight[0].numel() ** 0.5
            layer.down = nn.Parameter(down.to(backbone.device))
            layer.up = nn.Parameter(torch.zeros(outputs, rank, device=backbone.device))
            layer.register_forward_hook(_add_update)
            weights += [layer.down, layer.up]
    return backbone, weights


def _add_update(layer: nn.Linear | nn.Conv2d, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    down, up = (layer.get_parameter(name).to(output.dtype) for name in ("down", "up"))
    if isinstance(layer, nn.Linear):
        return output + F.linear(F.linear(inputs[0], down), up)
    hidden = F.conv2d(inputs[0], down, None, layer.stride, layer.padding, layer.dilation)
    return output + F.conv2d(hidden, up[..., None, None])
