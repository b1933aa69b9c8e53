"""Prompts to text states, with learned vectors spliced in. The tokenizer and the token table are never changed."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.choices import MAX_TEXT
from ..core.errors import CCEError
from ..files.embeddings import Embedding
from ..weights.architecture import Architecture

log = logging.getLogger("cce")


@dataclass(frozen=True)
class TextEncoder:
    """Ids past the end of the token table pick rows of the added words, and after those the learned vectors.

    With SDXL's two encoders, a word's vector is its two vectors side by side, and so is a token's state. The pooled
    output follows the states as one more row, so that a prompt is a single tensor in every family.
    """

    networks: Sequence[Any]
    tokenizer: Any
    added_words: Mapping[str, Tensor]
    architecture: Architecture

    @property
    def tables(self) -> list[Tensor]:
        return [network.get_input_embeddings().weight for network in self.networks]

    @cached_property
    def table(self) -> Tensor:
        return self.tables[0]

    @property
    def widths(self) -> tuple[int, ...]:
        return self.architecture.text_widths

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def length(self) -> int:
        return self.networks[0].config.max_position_embeddings

    def words(self, ids: list[int]) -> Tensor:
        return torch.cat([table[ids] for table in self.tables], 1)

    @cached_property
    def word_norm(self) -> float:
        """The length of a typical word vector, which makes learning rates and distances independent of the model."""
        return torch.stack([table.norm(dim=1) for table in self.tables]).norm(dim=0).median().item()

    def ids(self, prompts: Sequence[str], token: str | None = None, vectors: int = 0) -> Tensor:
        """[prompts, length]. Each prompt must hold `token`, which stands for that many learned vectors."""
        slots = {word.lower(): [len(self.table) + row] for row, word in enumerate(self.added_words)}
        first_learned = len(self.table) + len(self.added_words)
        if token:
            slots[token.lower()] = list(range(first_learned, first_learned + vectors))
        rows = {prompt: self._row(prompt, slots, token, first_learned) for prompt in dict.fromkeys(prompts)}
        return torch.tensor([rows[prompt] for prompt in prompts], device=self.table.device)

    def _row(self, prompt: str, slots: dict[str, list[int]], token: str | None, first_learned: int) -> list[int]:
        if len(prompt) > MAX_TEXT:
            raise CCEError(f"A prompt has {len(prompt):,} characters; the limit is {MAX_TEXT:,}.")
        pieces = re.split(f"({'|'.join(map(_whole_word, slots))})", prompt.lower()) if slots else [prompt]
        ids = [index for piece in pieces for index in slots.get(piece) or self.plain_ids(piece)]
        room = self.length - 2
        if token and max(ids, default=0) < first_learned:
            raise CCEError(f"The prompt {prompt!r} does not use the embedding. Put {token} in it.")
        if token and max(ids[room:], default=0) >= first_learned:
            raise CCEError(f"The model reads {room} tokens, and in {prompt[:60]!r} the embedding reaches past them.")
        if len(ids) > room:
            _warn_once(f"A prompt is longer than the {room} tokens that the model reads, so its end is cut off.")
        ids = [self.tokenizer.bos_token_id, *ids[:room], self.tokenizer.eos_token_id]
        return ids + (self.architecture.padding[:1] or [self.tokenizer.pad_token_id]) * (room + 2 - len(ids))

    def plain_ids(self, text: str) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if max(ids, default=0) >= len(self.table):
            raise CCEError(f"{text!r} holds a token that the text encoder has no row for.")
        return ids

    def states(self, ids: Tensor, vectors: Tensor | None = None) -> Tensor:
        """[prompts, length, width], differentiable in `vectors`."""
        extra = [rows.to(self.table.device) for rows in (*self.added_words.values(), vectors) if rows is not None]
        rows = torch.cat(extra).split(self.widths, 1) if extra else [None] * len(self.networks)
        if len(self.networks) == 1:
            return self._run(self.networks[0], ids, rows[0]).last_hidden_state
        ends = (ids == self.tokenizer.eos_token_id).int().argmax(1)
        padded = ids.masked_fill(
            torch.arange(self.length, device=ids.device) > ends[:, None], self.architecture.padding[1]
        )
        first, second = map(self._run, self.networks, (ids, padded), rows)
        states = torch.cat([output.hidden_states[self.architecture.text_layer] for output in (first, second)], -1)
        pooled = self.networks[1].text_projection(second.last_hidden_state[torch.arange(len(ids)), ends])
        return torch.cat([states, F.pad(pooled, (0, self.width - pooled.shape[1]))[:, None]], 1)

    def split(self, states: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens' states, and the pooled output if the family has one."""
        if len(self.networks) == 1:
            return states, None
        return states[:, :-1], states[:, -1, : self.networks[1].config.projection_dim]

    def _run(self, network: Any, ids: Tensor, rows: Tensor | None) -> Any:
        run = partial(network, output_hidden_states=len(self.networks) > 1)
        if rows is None:
            return run(ids)
        # A product, not an index: its backward pass adds up in a fixed order on every device.
        chosen = ids[..., None] == len(self.table) + torch.arange(len(rows), device=ids.device)
        is_extra = chosen.any(-1, keepdim=True)
        hook = network.get_input_embeddings().register_forward_hook(
            lambda module, inputs, words: torch.where(is_extra, chosen.to(rows.dtype) @ rows, words)
        )
        try:
            return run(ids.masked_fill(is_extra[..., 0], 0))
        finally:
            hook.remove()

    @torch.no_grad()
    def encode(self, prompts: Sequence[str], embedding: Embedding | None = None) -> Tensor:
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        token, vectors = (embedding.token, embedding.vectors) if embedding else (None, None)
        ids = self.ids(list(distinct), token, 0 if vectors is None else len(vectors))
        states = self.states(ids, vectors)
        if len(distinct) == 1:  # a view, by which the UNet knows that one row serves all
            return states.expand(len(prompts), -1, -1)
        return states[[distinct[prompt] for prompt in prompts]]


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _whole_word(token: str) -> str:
    """A token that begins or ends with a letter must not match inside a longer word."""
    return (r"(?<!\w)" if token[0].isalnum() else "") + re.escape(token) + (r"(?!\w)" if token[-1].isalnum() else "")
