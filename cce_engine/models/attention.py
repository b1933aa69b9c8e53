"""Attention. For bfloat16 on a CPU, blocks of plain matrix products run twice as fast as SDPA's kernel."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_VALUES = 2**21  # the attention weights of one head's block, few enough to stay in the processor's cache


def attend(layer: Any, pixels: Tensor, context: Tensor) -> Tensor:
    """A diffusers attention layer. Each row of `context` serves an equal run of the rows of `pixels`."""
    queries = layer.to_q(pixels).view(len(context), -1, pixels.shape[-1])
    q, k, v = (
        part.unflatten(-1, (layer.heads, -1)).transpose(1, 2)
        for part in (queries, layer.to_k(context), layer.to_v(context))
    )
    if (q.device.type, q.dtype) != ("cpu", torch.bfloat16):
        mixed = F.scaled_dot_product_attention(q, k, v)
    elif q.shape[2] * k.shape[2] < BLOCK_VALUES // 2:
        mixed = (q @ (k * layer.scale).mT).softmax(-1) @ v
    else:
        mixed = BlockedAttention.apply(*(part.flatten(0, 1).contiguous() for part in (q, k * layer.scale, v)))
    return layer.to_out[0](mixed.view(q.shape).transpose(1, 2).reshape(pixels.shape))


def _blocks(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice]]:
    """Heads and rows. With a head for each thread, a block's weights never leave the core that made them."""
    heads, rows = torch.get_num_threads(), max(1, BLOCK_VALUES // keys.shape[1])
    for head, row in product(range(0, len(queries), heads), range(0, queries.shape[1], rows)):
        yield slice(head, head + heads), slice(row, row + rows)


class BlockedAttention(torch.autograd.Function):
    """softmax(q k^T) v for [heads, tokens, width]. The weights are made again on the way back, and never stored."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        context.save_for_backward(q, k, v)
        output, keys = torch.empty_like(q), k.mT.contiguous()
        for heads, rows in _blocks(q, k):
            output[heads, rows] = (q[heads, rows] @ keys[heads]).softmax(-1) @ v[heads]
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = context.saved_tensors
        d_output, keys, values = gradients[0].contiguous(), k.mT.contiguous(), v.mT.contiguous()
        d_q, d_keys, d_values = torch.empty_like(q), torch.zeros(keys.shape), torch.zeros(values.shape)
        for heads, rows in _blocks(q, k):
            weights = (q[heads, rows] @ keys[heads]).softmax(-1)
            d_scores = torch._softmax_backward_data(d_output[heads, rows] @ values[heads], weights, -1, q.dtype)
            d_q[heads, rows] = d_scores @ k[heads]
            d_keys[heads] += q[heads, rows].mT @ d_scores  # summed in fp32
            d_values[heads] += d_output[heads, rows].mT @ weights
        return d_q, d_keys.mT.to(q.dtype), d_values.mT.to(q.dtype)
