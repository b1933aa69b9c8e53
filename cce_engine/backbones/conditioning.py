"""What a denoiser is told of a batch of prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..runtime.devices import send


@dataclass(frozen=True)
class Conditioning:
    ids: Tensor  # [batch, tokens]
    states: Tensor  # [batch, tokens, width]
    pooled: Tensor | None = None  # [batch, width], in the families that have it
    vectors: Tensor | None = None  # the learned ones, which the last ids past the token table stand for
    notes: Mapping[str, Tensor] = field(default_factory=dict)  # a defence's, each [batch, ...]
    guidance: float = 1.0  # the scale, for a model that has guidance distilled into it

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | Tensor | list[int]) -> "Conditioning":
        if not isinstance(index, slice):
            index = send(torch.as_tensor(index), self.ids.device)
        return self._map(lambda rows: rows[index])

    def expand(self, batch_size: int) -> "Conditioning":
        """A single prompt serves a whole batch."""
        return self._map(lambda rows: rows.expand(batch_size, *rows.shape[1:]))

    def with_notes(self, notes: Mapping[str, Tensor]) -> "Conditioning":
        return replace(self, notes={**self.notes, **notes})

    def to(self, device: torch.device) -> "Conditioning":
        return self._map(lambda rows: send(rows, device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Conditioning":
        pooled = None if self.pooled is None else change(self.pooled)
        notes = {name: change(rows) for name, rows in self.notes.items()}
        return Conditioning(change(self.ids), change(self.states), pooled, self.vectors, notes, self.guidance)

    @staticmethod
    def cat(parts: Sequence["Conditioning"]) -> "Conditioning":
        """It keeps the first part's vectors and guidance, and the notes that all parts have."""
        pooled = [part.pooled for part in parts if part.pooled is not None]
        shared = [name for name in parts[0].notes if all(name in part.notes for part in parts)]
        return Conditioning(
            torch.cat([part.ids for part in parts]),
            torch.cat([part.states for part in parts]),
            torch.cat(pooled) if pooled else None,
            parts[0].vectors,
            {name: torch.cat([part.notes[name] for part in parts]) for name in shared},
            parts[0].guidance,
        )
