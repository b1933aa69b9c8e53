"""T5 and CLIP side by side, each with a tokenizer of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..files.embeddings import Embedding
from ..runtime.devices import send
from ..weights.flux import FluxArchitecture
from .text import TextEncoder


@dataclass(frozen=True)
class PairedText(TextEncoder):
    """The tokenizer, the table and the words are T5's. A row of ids holds T5's, and then CLIP's.

    A vector is CLIP's part beside T5's. T5's words are hundreds of times as long as CLIP's, so in the engine its part
    is shrunk to CLIP's scale, where one learning rate and one length suit both. An `Embedding` holds the true values.
    """

    architecture: FluxArchitecture
    clip_tokenizer: Any

    @cached_property
    def clip(self) -> TextEncoder:
        return TextEncoder(self.networks, self.clip_tokenizer, self.added_words, self.architecture)

    @cached_property
    def table(self) -> Tensor:
        return self.tables[1]

    @property
    def length(self) -> int:
        return self.architecture.text_length

    @property
    def room(self) -> int:
        return self.length - 1

    @cached_property
    def _coordinates(self) -> list[float]:
        """The size of a typical word's coordinates, in each encoder."""
        return [table.norm(dim=1).median().item() / table.shape[1] ** 0.5 for table in self.tables]

    @cached_property
    def word_norm(self) -> float:
        return self._coordinates[0] * self.width**0.5

    @cached_property
    def units(self) -> Tensor:
        """[width]: a vector times these has the true values."""
        units = torch.ones(self.width)
        units[self.widths[0] :] = self._coordinates[1] / self._coordinates[0]
        return send(units, self.table.device)

    def embedding(self, token: str, vectors: Tensor, record: dict[str, Any] | None = None) -> Embedding:
        embedding = super().embedding(token, vectors * self.units, record)
        return replace(embedding, second_key=self.architecture.family.encoders[1].key)

    def vectors_of(self, embedding: Embedding) -> Tensor:
        return send(embedding.vectors, self.table.device) / self.units

    def words(self, ids: list[int]) -> Tensor:
        """CLIP's part is the mean of its own tokens for the same text."""
        texts = self.tokenizer.batch_decode([[index] for index in ids])
        spelled = self.clip_tokenizer(texts, add_special_tokens=False).input_ids
        flat, starts = list(chain(*spelled)), [0, *accumulate(map(len, spelled[:-1]))]
        indices, offsets = (send(torch.tensor(each, dtype=torch.long), self.table.device) for each in (flat, starts))
        return torch.cat([F.embedding_bag(indices, self.clip.table, offsets), self.table[ids]], 1) / self.units

    def ids(self, prompts: Sequence[str], token: str | None = None, vectors: int = 0) -> Tensor:
        return torch.cat([super().ids(prompts, token, vectors), self.clip.ids(prompts, token, vectors)], 1)

    def has_room(self, prompt: str, token: str, vectors: int) -> bool:
        return super().has_room(prompt, token, vectors) and self.clip.has_room(prompt, token, vectors)

    def last_word(self, prompt: str) -> int:
        return max(0, super().last_word(prompt) - 1)  # there is no start token

    def _framed(self, ids: list[int]) -> list[int]:
        return [*ids, self.tokenizer.eos_token_id] + [self.tokenizer.pad_token_id] * (self.room - len(ids))
