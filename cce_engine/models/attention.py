"""Attention. For bfloat16 on a CPU, blocks of matrix products run over twice as fast as SDPA's kernel."""

import math
from functools import cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCKED_FROM = 2**20  # attention weights of one head
THREAD_ROWS = 512  # tokens that a thread takes at once, few enough for their weights to stay in the processor's cache
SAMPLED_KEYS = 32  # from which a query's highest score is guessed
HEADROOM = 50.0  # between that guess and zero; bfloat16 reaches down to exp(-87)
HIGHEST_SUM = math.exp(-10)  # below this, sigmoid(x) is exp(x) to one part in 20,000


def attend(layer: Any, pixels: Tensor, context: Tensor) -> Tensor:
    """A diffusers attention layer. Each row of `context` serves an equal run of the rows of `pixels`."""
    queries = layer.to_q(pixels).view(len(context), -1, pixels.shape[-1])
    q, k, v = (
        part.unflatten(-1, (layer.heads, -1)).transpose(1, 2)
        for part in (queries, layer.to_k(context), layer.to_v(context))
    )
    if (q.device.type, q.dtype) != ("cpu", torch.bfloat16) or not _has_onednn_bf16():
        mixed = F.scaled_dot_product_attention(q, k, v)
    elif q.shape[2] * k.shape[2] < BLOCKED_FROM:
        mixed = ((k * layer.scale) @ q.mT).softmax(-2).mT @ v  # a softmax along short rows is slow
    else:
        mixed = BlockedAttention.apply(*(part.flatten(0, 1).contiguous() for part in (q, k * layer.scale, v)))
    return layer.to_out[0](mixed.view(q.shape).transpose(1, 2).reshape(pixels.shape))


@cache
def _has_onednn_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class BlockedAttention(torch.autograd.Function):
    """softmax(q k^T) v for [heads, tokens, width]. The weights are made again on the way back, and never stored.

    No pass over the weights is spent outside a matrix product. Two more columns in each factor subtract a number
    from each row or add the row up, and oneDNN applies a sigmoid or a multiplication to the product as it goes.
    """

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (F.pad(part, (0, 2), value=1) for part in (k, v))
        queries = _lowered(q, k[:, :: k.shape[1] // SAMPLED_KEYS | 1])  # an odd step, so not one column of pixels
        sums = torch.empty_like(queries)
        for head, block in product(range(len(keys)), _blocks(queries)):
            _multiply(_weights(queries[head, block], keys[head]), values[head], sums[head, block])
        for head, is_missed in enumerate(sums[..., -1] > HIGHEST_SUM):  # queries with a score far above the guess
            missed = is_missed.nonzero()[:, 0]
            for rows in missed.split(THREAD_ROWS) if len(missed) else ():
                queries[head, rows] = _lowered(q[head, rows], k[head])
                sums[head, rows] = _weights(queries[head, rows], keys[head]) @ values[head]
        totals = sums[..., -1:].clone()
        output = sums[..., :-2] / totals
        context.save_for_backward(queries, keys, values, totals, output)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values, totals, output = context.saved_tensors
        # d score = weight (d output . value - d output . output), with the weights' totals moved into d output
        d_output = gradients[0] / totals
        d_output = _less(d_output, (d_output.float() * output).sum(-1, keepdim=True))
        d_q, d_keys, d_values = (torch.empty_like(part) for part in (queries, keys, values))
        for head in range(len(keys)):
            to_queries = []
            for rows in _blocks(keys):  # transposed, so that only one of the three gradients is a sum over blocks
                weights = _weights(keys[head, rows], queries[head])
                d_scores = _product_times(values[head, rows], d_output[head], weights)
                _multiply(weights, d_output[head], d_values[head, rows])
                _multiply(d_scores, queries[head], d_keys[head, rows])
                to_queries.append(_by_thread(keys[head, rows]).mT @ _by_thread(d_scores))
            d_q[head] = torch.cat(to_queries).sum(0).T
        return d_q[..., :-2], d_keys[..., :-2], d_values[..., :-2]


def _blocks(tokens: Tensor) -> list[slice]:
    rows = torch.get_num_threads() * THREAD_ROWS
    return [slice(start, start + rows) for start in range(0, tokens.shape[1], rows)]


def _by_thread(rows: Tensor) -> Tensor:
    """As a batch with one part for each thread, so that a part stays in the cache of the core that made it."""
    return rows.unflatten(0, (math.gcd(len(rows), torch.get_num_threads()), -1))


def _multiply(rows: Tensor, factor: Tensor, out: Tensor) -> None:
    parts = _by_thread(rows)
    torch.bmm(parts, factor.repeat(len(parts), 1, 1), out=_by_thread(out))


def _less(rows: Tensor, amounts: Tensor) -> Tensor:
    """Appends minus each row's amount as two columns, whose sum holds twice the digits of one."""
    rounded = amounts.to(rows.dtype)
    return torch.cat([rows, -rounded, (rounded - amounts).to(rows.dtype)], -1)


def _lowered(q: Tensor, k: Tensor) -> Tensor:
    """The queries, changed so that their highest score with these keys is -HEADROOM."""
    return _less(q, (q.float() @ k.float().mT).amax(-1, keepdim=True) + HEADROOM)


def _weights(rows: Tensor, columns: Tensor) -> Tensor:
    """exp(scores), which far below zero is their sigmoid."""
    return torch.ops.mkldnn._linear_pointwise(rows, columns, None, "sigmoid", [], "")


def _product_times(rows: Tensor, columns: Tensor, factors: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.binary(rows, factors, columns, None, "mul")
