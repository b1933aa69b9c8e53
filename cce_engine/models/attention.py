"""Self-attention for bfloat16 on a CPU, where blocks of plain matrix products run twice as fast as SDPA's kernel."""

from typing import Any

import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import Tensor

MIN_TOKENS = 1024  # below this, SDPA is as fast
BLOCK_VALUES = 2**20  # the attention weights of one block, few enough to stay in the processor's cache


def _blocks(tokens: int) -> list[slice]:
    rows = max(1, BLOCK_VALUES // tokens)
    return [slice(start, start + rows) for start in range(0, tokens, rows)]


class BlockedAttention(torch.autograd.Function):
    """softmax(q k^T) v for [heads, tokens, width]. The weights are made again on the way back, and never stored."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        context.save_for_backward(q, k, v)
        output, keys = torch.empty_like(q), k.mT.contiguous()
        for head in range(len(q)):
            for rows in _blocks(q.shape[1]):
                output[head, rows] = (q[head, rows] @ keys[head]).softmax(-1) @ v[head]
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = context.saved_tensors
        d_output, keys, values = gradients[0].contiguous(), k.mT.contiguous(), v.mT.contiguous()
        d_q, d_keys, d_values = torch.empty_like(q), torch.zeros(keys.shape), torch.zeros(values.shape)
        for head in range(len(q)):
            for rows in _blocks(q.shape[1]):
                weights = (q[head, rows] @ keys[head]).softmax(-1)
                d_scores = torch._softmax_backward_data(d_output[head, rows] @ values[head], weights, -1, q.dtype)
                d_q[head, rows] = d_scores @ k[head]
                d_keys[head] += q[head, rows].T @ d_scores  # summed in fp32
                d_values[head] += d_output[head, rows].T @ weights
        return d_q, d_keys.mT.to(q.dtype), d_values.mT.to(q.dtype)


class BlockedProcessor(AttnProcessor2_0):
    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: None = None
    ) -> Tensor:
        if encoder_hidden_states is not None or hidden_states.shape[1] < MIN_TOKENS:
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)
        q, k, v = (
            attn.head_to_batch_dim(layer(hidden_states)).contiguous() for layer in (attn.to_q, attn.to_k, attn.to_v)
        )
        return attn.to_out[0](attn.batch_to_head_dim(BlockedAttention.apply(q * attn.scale, k, v)))
