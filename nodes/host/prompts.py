"""The tokens of a sampler's prompt, which SPM and SAFREE need and a CONDITIONING does not have."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...cce_engine.backbones.conditioning import Conditioning
from ...cce_engine.core.errors import CCEError

ENCODE = "encode_token_weights"
ENCODED = "cce_encoded"  # a conditioning's entry for its tokens, and the states that they gave
FIRST_LEARNED = 2**24  # the id of an embedding's first vector, past any vocabulary


def keeping_tokens(clip: Any) -> Any:
    """As an object patch, which outlasts LoRA loaders and other nodes that clone the CLIP."""
    clip = clip.clone()
    clip.patcher.add_object_patch(ENCODE, partial(_encode, clip.cond_stage_model))
    return clip


def _encode(encoder: Any, tokens: dict[str, Any]) -> tuple[Any, ...]:
    states, pooled, *extra = getattr(type(encoder), ENCODE)(encoder, tokens)
    return states, pooled, dict(*extra) | {ENCODED: (tokens, states)}


def plain_tokens(clip: Any, text: str) -> dict[str, Any]:
    """Of the text as it stands, which is how the engine reads it: brackets are no emphasis."""
    tokens = clip.tokenize(text.replace("(", "\\(").replace(")", "\\)"))
    if any(len(chunks) > 1 for chunks in tokens.values()):
        raise CCEError("A concept to keep out must fit in the 75 tokens that the text encoder reads at once.")
    return tokens


def prompt_of(positive: Sequence[dict[str, Any]], method: str) -> Conditioning:
    if any(ENCODED not in entry for entry in positive):
        raise CCEError(
            f"{method} needs the prompt's tokens. Encode the positive prompt with the CLIP output of the node that "
            f"adds {method}."
        )
    tokens, states = positive[0][ENCODED]
    chunk, *more = next(iter(tokens.values()))
    if more or len(positive) > 1 or not torch.equal(states.cpu(), positive[0]["cross_attn"].cpu()):
        raise CCEError(f"{method} reads one positive prompt of up to 75 tokens, not a longer, combined or edited one.")
    ids, vectors = [], []
    for token, *_ in chunk:
        if isinstance(token, Tensor):
            vectors.append(token)
            token = FIRST_LEARNED + len(vectors) - 1
        ids.append(token)
    return Conditioning(torch.tensor([ids]), states.cpu(), vectors=torch.stack(vectors) if vectors else None)


@dataclass(frozen=True)
class HostEncoder:
    """The host's CLIP as a defence's `Encoder`, with its results on the CPU."""

    clip: Any

    def condition(self, prompts: Sequence[str]) -> Conditioning:
        chunks = (next(iter(plain_tokens(self.clip, prompt).values()))[0] for prompt in prompts)
        return self.condition_ids(torch.tensor([[token for token, *_ in chunk] for chunk in chunks]))

    def condition_ids(self, ids: Tensor, vectors: Tensor | None = None) -> Conditioning:
        learned = {} if vectors is None else dict(enumerate(vectors, FIRST_LEARNED))
        chunks = [[(learned.get(token, token), 1.0) for token in row] for row in ids.tolist()]
        tokens = dict.fromkeys(self.clip.tokenize(""), chunks)
        states, pooled = self.clip.encode_from_tokens(tokens, return_pooled=True)
        return Conditioning(ids, states.cpu().view(*ids.shape, -1), pooled if len(tokens) > 1 else None)
