"""Weights that are not in use wait in main memory when a card needs their room."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .devices import has_own_memory, release_memory, room_on
from .stored_layers import StoredLinear

PASS_ROOM = 2 * 10**9  # bytes for the largest pass without a gradient


class Parking:
    """Only a weight's data moves, so the modules that share it, and their hooks, stay as they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights = WeakValueDictionary[int, Tensor]()  # by id, the longest unused first
        self._has_parked = False

    def add(self, *networks: nn.Module) -> None:
        for layer in nn.ModuleList(networks).modules():
            # The token tables are read outside any pass, and a stored layer fetches its own weight.
            if not isinstance(layer, nn.Embedding | StoredLinear):
                self._weights.update({id(weight): weight for weight in layer.parameters(recurse=False)})

    def fetch(self, needed: Sequence[Tensor]) -> None:
        """Moves nothing if these are on the device already."""
        if self._has_parked and any(weight.is_cpu and id(weight) in self._weights for weight in needed):
            self.make_room(needed, PASS_ROOM)

    def make_room(self, needed: Sequence[Tensor], room: int) -> None:
        """Brings `needed` to the device, and parks others until `room` bytes are free beside them or none is left."""
        if not has_own_memory(self._device):
            return
        kept = {id(weight): weight for weight in needed if self._weights.pop(id(weight), None) is not None}
        idle = [weight for weight in self._weights.values() if not weight.is_cpu]
        self._weights.update(kept)
        absent = [weight for weight in kept.values() if weight.is_cpu]
        lacking = room + sum(weight.nbytes for weight in absent) - room_on(self._device)
        if lacking > 0 and idle:
            self._has_parked = True
            while lacking > 0 and idle:
                weight = idle.pop(0)
                weight.data = weight.data.cpu()
                lacking -= weight.nbytes
            release_memory()
        for weight in absent:
            weight.data = weight.data.to(self._device)
