"""The UNet's 3x3 convolutions, as matrix products where a CPU is faster that way."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDE = 256  # channels from which the sums outweigh the passes that put them in place


def convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """A CPU rearranges a convolution's weights at every call. On few pixels that outweighs the sums themselves."""
    (rows, _, height, width), step = x.shape, layer.stride[0]
    if x.device.type != "cpu" or rows * height * width > step**2 * layer.out_channels // 2:
        return layer(x)
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = [
        padded[:, top : top + height : step, left : left + width : step] for top, left in product(range(3), range(3))
    ]
    return F.linear(torch.cat(patches, -1), layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias).permute(0, 3, 1, 2)


def convolve_enlarged(layer: Any, x: Tensor, size: torch.Size) -> Tensor:
    """Enlarging repeats each pixel four times, so a quarter of the products are enough if they are made before it."""
    if x.device.type != "cpu" or layer.out_channels < WIDE or size != (2 * x.shape[2], 2 * x.shape[3]):
        return convolve(layer, F.interpolate(x, size, mode="nearest"))
    taps = F.linear(x.permute(0, 2, 3, 1), layer.weight.permute(2, 3, 0, 1).flatten(0, 2))
    taps = taps.unflatten(-1, (3, 3, -1))  # [rows, y, x, the kernel's y, the kernel's x, channels]
    return (_doubled(_doubled(taps, 1), 2) + layer.bias).permute(0, 3, 1, 2)


def _doubled(taps: Tensor, axis: int) -> Tensor:
    """Doubles one axis of the picture and sums the kernel's next axis over it."""
    before, at, after = taps.unbind(3)
    later_axes = (0, 0) * (at.ndim - 1 - axis)
    even = F.pad(before, (*later_axes, 1, -1)) + at + after
    odd = before + at + F.pad(after, (*later_axes, -1, 1))
    return torch.stack([even, odd], axis + 1).flatten(axis, axis + 1)
