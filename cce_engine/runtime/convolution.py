"""The UNet's 3x3 convolutions, each in the form that a CPU does fastest."""

from collections.abc import Callable, Sequence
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
        return Winograd.apply(x, layer.weight, layer.bias) if _suits_winograd(layer, x) else layer(x)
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


def _suits_winograd(layer: nn.Conv2d, x: Tensor) -> bool:
    is_plain = x.device.type == "cpu" and layer.stride[0] == 1 and x.shape[2] % 2 == 0
    return is_plain and layer.out_channels >= WIDE and not any(part.requires_grad for part in layer.parameters())


class Winograd(torch.autograd.Function):
    """A frozen convolution by F(2, 3) down the picture: four 1x3 convolutions make two rows, where six would."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        top, middle, bottom = weight.split(1, 2)
        half_sum = (top + bottom).lerp_(middle, 0.5)
        context.kernels = top, half_sum, half_sum - middle, bottom
        return _in_pairs(F.conv2d, x, context.kernels, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        top, even, odd, bottom = context.kernels
        return _in_pairs(F.conv_transpose2d, gradients[0], (bottom, even, odd, top), None), None, None


def _in_pairs(slide: Callable[..., Tensor], x: Tensor, kernels: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    padded = F.pad(x, (0, 0, 1, 1)).contiguous(memory_format=torch.channels_last)
    d0, d1, d2, d3 = (padded[:, :, start : start + x.shape[2] : 2] for start in range(4))
    inputs, biases = (d0 - d2, d1 + d2, d2 - d1, d1 - d3), (None, bias, None, None)
    m0, m1, m2, m3 = (slide(*given, padding=(0, 1)) for given in zip(inputs, kernels, biases, strict=True))
    output = torch.empty((len(x), m0.shape[1], *x.shape[2:]), dtype=x.dtype, memory_format=torch.channels_last)
    torch.add(m0.add_(m1), m2, out=output[:, :, ::2])
    torch.sub(m1.sub_(m2), m3, out=output[:, :, 1::2])
    return output
