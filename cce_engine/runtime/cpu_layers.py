"""Replacements for a UNet's wide 3x3 convolutions, each in the form that a CPU computes fastest."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, cast

import torch
import torch.nn.functional as F
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

WIDE = 256  # channels from which the products saved outweigh the extra copies


def use_cpu_layers(unet: nn.Module) -> None:
    """The new layers keep the weights and the names of the old ones."""
    layers: list[Any] = list(unet.modules())
    for layer in layers:
        if type(layer) is Upsample2D and layer.out_channels >= WIDE:
            layer.__class__ = FastUpsample
            layer.conv.__class__ = UpsamplingConv2d
        elif type(layer) is nn.Conv2d and layer.kernel_size == (3, 3) and layer.out_channels >= WIDE:
            layer.__class__ = FastConv2d


class FastConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        stride = self.stride[0]
        if batch_size * height * width <= stride**2 * self.out_channels // 2:
            return self._as_matrix_product(x)
        if stride == 1 and height % 2 == 0 and not any(part.requires_grad for part in self.parameters()):
            return Winograd.apply(x, self.weight, self.bias)
        return super().forward(x)

    def _as_matrix_product(self, x: Tensor) -> Tensor:
        """A CPU rearranges a convolution's weights at every call. On few pixels that outweighs the products."""
        height, width = x.shape[2:]
        stride = self.stride[0]
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        corners = product(range(3), range(3))
        patches = [padded[:, top : top + height : stride, left : left + width : stride] for top, left in corners]
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(torch.cat(patches, -1), weight, self.bias).permute(0, 3, 1, 2)


class FastUpsample(Upsample2D):
    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self.conv(x, output_size)


class UpsamplingConv2d(FastConv2d):
    """Upsampling repeats each pixel four times, so a quarter of the products are enough if they are made before it."""

    def forward(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        if size is not None:
            return super().forward(F.interpolate(x, size, mode="nearest"))
        taps = F.linear(x.permute(0, 2, 3, 1), self.weight.permute(2, 3, 0, 1).flatten(0, 2))
        taps = taps.unflatten(-1, (3, 3, -1))  # [batch, y, x, the kernel's y, the kernel's x, channels]
        return (_doubled(_doubled(taps, 1), 2) + cast(Tensor, self.bias)).permute(0, 3, 1, 2)


def _doubled(taps: Tensor, axis: int) -> Tensor:
    """Doubles one axis of the picture and sums the kernel's next axis over it."""
    before, at, after = taps.unbind(3)
    later_axes = (0, 0) * (at.ndim - 1 - axis)
    even = F.pad(before, (*later_axes, 1, -1)) + at + after
    odd = before + at + F.pad(after, (*later_axes, -1, 1))
    return torch.stack([even, odd], axis + 1).flatten(axis, axis + 1)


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
