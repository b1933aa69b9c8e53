"""Prompts to text states, with learned vectors spliced in. The tokenizer and the token table are never changed."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..core.choices import MAX_TEXT
from ..core.errors import CCEError
from ..files.embeddings import Embedding
from ..runtime.devices import send
from ..weights.architecture import Architecture

log = logging.getLogger("cce")


@dataclass(frozen=True)
class TextEncoder:
    """Ids past the end of the token table pick the added words, and after those the learned vectors.

    With SDXL's two encoders, a word's vector is its two vectors side by side.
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

    @property
    def room(self) -> int:
        """The tokens that a prompt can have, between the start and the end token."""
        return self.length - 2

    def words(self, ids: list[int]) -> Tensor:
        return torch.cat([table[ids] for table in self.tables], 1).float()

    @cached_property
    def word_norm(self) -> float:
        """The length of a typical word vector, which makes learning rates and distances independent of the model."""
        return torch.stack([table.float().norm(dim=1) for table in self.tables]).norm(dim=0).median().item()

    def embedding(self, token: str, vectors: Tensor, record: dict[str, Any] | None = None) -> Embedding:
        first_width = self.widths[0] if len(self.widths) > 1 else None
        return Embedding(token, vectors.detach().cpu().clone(), record or {}, first_width)

    def vectors_of(self, embedding: Embedding) -> Tensor:
        return embedding.vectors

    def last_word(self, prompt: str) -> int:
        """The position of the prompt's last token before the end token."""
        return min(len(self._tokenize(prompt, None, 0)), self.room)

    def ids(self, prompts: Sequence[str], token: str | None = None, vectors: int = 0) -> Tensor:
        """[prompts, length]. Each prompt must hold `token`, which stands for that many learned vectors."""
        padded = {prompt: self._padded(prompt, token, vectors) for prompt in dict.fromkeys(prompts)}
        return send(torch.tensor([padded[prompt] for prompt in prompts]), self.table.device)

    def has_room(self, prompt: str, token: str, vectors: int) -> bool:
        """Whether all the learned vectors lie within the tokens that the model reads."""
        return max(self._tokenize(prompt, token, vectors)[self.room :], default=0) < self._first_learned

    @property
    def _first_learned(self) -> int:
        return len(self.table) + len(self.added_words)

    def _tokenize(self, prompt: str, token: str | None, vectors: int) -> list[int]:
        if len(prompt) > MAX_TEXT:
            raise CCEError(f"A prompt has {len(prompt):,} characters; the limit is {MAX_TEXT:,}.")
        slots = {word.lower(): [len(self.table) + index] for index, word in enumerate(self.added_words)}
        if token:
            slots[token.lower()] = list(range(self._first_learned, self._first_learned + vectors))
        pieces = re.split(f"(?i)({'|'.join(map(_whole_word, slots))})", prompt) if slots else [prompt]
        return [index for piece in pieces for index in slots.get(piece.lower()) or self.plain_ids(piece)]

    def _padded(self, prompt: str, token: str | None, vectors: int) -> list[int]:
        ids = self._tokenize(prompt, token, vectors)
        if token and max(ids, default=0) < self._first_learned:
            raise CCEError(f"The prompt {prompt!r} does not use the embedding. Put {token} in it.")
        if len(ids) > self.room:
            if token and not self.has_room(prompt, token, vectors):
                raise CCEError(
                    f"The model reads {self.room} tokens, and in {prompt[:60]!r} the embedding reaches past them."
                )
            _warn_once(f"A prompt is longer than the {self.room} tokens that the model reads, so its end is cut off.")
        return self._framed(ids[: self.room])

    def _framed(self, ids: list[int]) -> list[int]:
        ids = [self.tokenizer.bos_token_id, *ids, self.tokenizer.eos_token_id]
        pad = self.architecture.padding[0] if self.architecture.padding else self.tokenizer.pad_token_id
        return ids + [pad] * (self.length - len(ids))

    def plain_ids(self, text: str) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if max(ids, default=0) >= len(self.table):
            raise CCEError(f"{text!r} holds a token that the text encoder has no row for.")
        return ids

    def run(self, encoder: int, ids: Tensor, vectors: Tensor | None, all_layers: bool = True) -> Any:
        """The output of one of the encoders, differentiable in `vectors`."""
        network = self.networks[encoder]
        extra = [send(part, ids.device) for part in (*self.added_words.values(), vectors) if part is not None]
        if not extra:
            return network(ids, output_hidden_states=all_layers)
        words = torch.cat(extra).split(self.widths, 1)[encoder]
        # A product, not an index: its backward pass adds up in a fixed order on every device.
        chosen = ids[..., None] == len(self.table) + torch.arange(len(words), device=ids.device)
        is_extra = chosen.any(-1, keepdim=True)

        def splice(module: nn.Module, inputs: Any, looked_up: Tensor) -> Tensor:
            return torch.where(is_extra, (chosen.to(words.dtype) @ words).to(looked_up.dtype), looked_up)

        with network.get_input_embeddings().register_forward_hook(splice, prepend=True):  # before a user's hooks
            return network(ids.masked_fill(is_extra[..., 0], 0), output_hidden_states=all_layers)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _whole_word(token: str) -> str:
    """A token that begins or ends with a letter must not match inside a longer word."""
    return (r"(?<!\w)" if token[0].isalnum() else "") + re.escape(token) + (r"(?!\w)" if token[-1].isalnum() else "")
