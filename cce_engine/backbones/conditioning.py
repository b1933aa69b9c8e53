"""What a denoiser is told of a batch of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.devices import send


@dataclass(frozen=True)
class Conditioning:
    ids: Tensor  # [batch, tokens]
    states: Tensor  # [batch, tokens, width]
    pooled: Tensor | None = None  # [batch, width], in the families that have it

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | Tensor | list[int]) -> "Conditioning":
        if not isinstance(index, slice):
            index = send(torch.as_tensor(index), self.ids.device)
        pooled = None if self.pooled is None else self.pooled[index]
        return Conditioning(self.ids[index], self.states[index], pooled)

    def expand(self, batch_size: int) -> "Conditioning":
        """A single prompt serves a whole batch."""
        pooled = None if self.pooled is None else self.pooled.expand(batch_size, -1)
        return Conditioning(self.ids.expand(batch_size, -1), self.states.expand(batch_size, -1, -1), pooled)

    @staticmethod
    def cat(parts: Sequence["Conditioning"]) -> "Conditioning":
        pooled = [part.pooled for part in parts if part.pooled is not None]
        return Conditioning(
            torch.cat([part.ids for part in parts]),
            torch.cat([part.states for part in parts]),
            torch.cat(pooled) if pooled else None,
        )
