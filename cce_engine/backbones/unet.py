"""The UNet's forward pass, over diffusers' own layers.

It differs from diffusers' pass in the work that it spares. Several prompts share all that comes before the first
cross-attention, and a prompt's keys and values are made once for all the latents that it serves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..runtime.convolution import convolve, convolve_enlarged

# What passes over the same latents and timesteps hand on to each other: the results from before the text enters.
Shared = dict[nn.Module, Tensor]


@dataclass(frozen=True)
class UNetPass:
    """The result has `rows` rows: all the latents under the first prompt, then all under the second, and so on."""

    unet: Any
    text: Tensor  # [rows or a divisor of it, tokens, width]
    rows: int
    recomputes: bool  # keeps only each layer's input for the backward pass
    shared: Shared | None = None

    def __call__(self, noisy: Tensor, timesteps: Tensor, added: Tensor | None) -> Tensor:
        """`added` is what SDXL adds to the time embedding, with as many rows as the text."""
        unet = self.unet
        time = unet.time_embedding(unet.time_proj(timesteps).to(noisy.dtype))
        if added is not None:
            extra = unet.add_embedding(added).repeat_interleave(self.rows // len(added), 0)
            time, noisy = _tiled(time, self.rows) + extra, _tiled(noisy, self.rows)
        time, skips = F.silu(time), [unet.conv_in(noisy)]
        for block in unet.down_blocks:
            for index in range(len(block.resnets)):
                skips.append(self._stage(block, index, skips[-1], time))
            skips += [convolve(layer.conv, skips[-1]) for layer in block.downsamplers or ()]
        x = self._stage(unet.mid_block, 1, self._stage(unet.mid_block, 0, skips[-1], time), time)
        for block in unet.up_blocks:
            for index in range(len(block.resnets)):
                x = self._stage(block, index, torch.cat([x, _tiled(skips.pop(), self.rows)], 1), time)
            for layer in block.upsamplers or ():
                x = convolve_enlarged(layer.conv, x, skips[-1].shape[2:])
        return unet.conv_out(F.silu(unet.conv_norm_out(x)))

    def _stage(self, block: Any, index: int, x: Tensor, time: Tensor) -> Tensor:
        x = self._once(block.resnets[index], partial(self._run, _resnet, block.resnets[index], x, time))
        if index >= len(getattr(block, "attentions", ())):
            return x
        transformer = block.attentions[index]
        pixels = _pointwise(transformer.proj_in, transformer.norm(x).flatten(2).mT)
        for layer in transformer.transformer_blocks:
            pixels = self._run(self._transformer_layer, layer, pixels, self.text)
        change = _pointwise(transformer.proj_out, pixels).view(self.rows, *x.shape[2:], -1).permute(0, 3, 1, 2)
        return _tiled(x, self.rows) + change

    def _transformer_layer(self, layer: Any, pixels: Tensor, text: Tensor) -> Tensor:
        pixels = _tiled(self._once(layer, partial(_self_attention, layer, pixels)), self.rows)
        pixels = pixels + attend(layer.attn2, layer.norm2(pixels), text)
        return pixels + _feed_forward(layer.ff.net, layer.norm3(pixels))

    def _once(self, layer: nn.Module, work: Callable[[], Tensor]) -> Tensor:
        if self.shared is None:
            return work()
        first = self.unet.down_blocks[0]
        layers = [transformer.transformer_blocks[0] for transformer in getattr(first, "attentions", ())]
        if layer not in (first.resnets[0], *layers[:1]):
            return work()
        if layer not in self.shared:
            self.shared[layer] = work()
        return self.shared[layer]

    def _run(self, part: Callable[..., Tensor], *inputs: Any) -> Tensor:
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(part, *inputs, use_reentrant=False, preserve_rng_state=False)
        return part(*inputs)


def _tiled(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else torch.cat([x] * (rows // len(x)))


def _resnet(block: Any, x: Tensor, time: Tensor) -> Tensor:
    shift = block.time_emb_proj(time)[..., None, None]
    change = convolve(block.conv1, F.silu(block.norm1(x))) + (shift if len(shift) == 1 else _tiled(shift, len(x)))
    change = convolve(block.conv2, F.silu(block.norm2(change)))
    return change + (block.conv_shortcut(x) if block.conv_shortcut else x)


def _self_attention(layer: Any, pixels: Tensor) -> Tensor:
    normed = layer.norm1(pixels)
    return pixels + attend(layer.attn1, normed, normed)


def _pointwise(layer: nn.Linear | nn.Conv2d, pixels: Tensor) -> Tensor:
    """SD 1.x has 1x1 convolutions where later families have linear layers."""
    return F.linear(pixels, layer.weight.flatten(1), layer.bias)


def _feed_forward(net: Any, pixels: Tensor) -> Tensor:
    """Two products in place of one: their halves are then contiguous, and so are the gradients."""
    (values, gates), (value_bias, gate_bias) = net[0].proj.weight.chunk(2), net[0].proj.bias.chunk(2)
    return net[2](F.linear(pixels, values, value_bias) * F.gelu(F.linear(pixels, gates, gate_bias)))


def attend(layer: Any, pixels: Tensor, context: Tensor) -> Tensor:
    """A diffusers attention layer. Each row of `context` serves an equal run of the rows of `pixels`."""
    queries = layer.to_q(pixels).view(len(context), -1, pixels.shape[-1])
    parts = (queries, layer.to_k(context), layer.to_v(context))
    mixed = F.scaled_dot_product_attention(*(part.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for part in parts))
    return layer.to_out[0](mixed.transpose(1, 2).reshape(pixels.shape))
