"""A set of example pictures. Past a few hundred they wait in a temporary file, so memory does not grow with them."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import torch
from torch import Tensor

from ..core.errors import CCEError

IN_MEMORY_BYTES = 2**27


class _Spool:
    def __init__(self, pictures: Iterable[Tensor]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.count, self._shape = 0, torch.Size([3, 0, 0])
        for picture in pictures:
            try:
                self._file.write(picture.contiguous().numpy().data)
            except OSError as error:
                raise CCEError(f"Cannot keep the pictures in {tempfile.gettempdir()}: {error.strerror}.") from error
            self.count, self._shape = self.count + 1, picture.shape

    def read(self, indices: Sequence[int]) -> Tensor:
        pictures = torch.empty(len(indices), *self._shape, dtype=torch.uint8)
        for picture, index in zip(pictures.numpy(), indices, strict=True):
            self._file.seek(index * picture.size)
            picture.data.cast("B")[:] = self._file.read(picture.size)
        return pictures


@dataclass(frozen=True)
class Examples:
    _spool: _Spool
    _indices: Sequence[int]
    captions: tuple[str, ...]  # none at all, or one for each picture, empty where it has none

    @staticmethod
    def of(pictures: Iterable[Tensor], captions: tuple[str, ...] = ()) -> "Examples":
        """The pictures are uint8 [3, side, side], all of one size."""
        spool = _Spool(pictures)
        if captions and len(captions) != spool.count:
            raise CCEError(f"There are {len(captions)} captions for {spool.count} pictures.")
        return Examples(spool, range(spool.count), captions)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def pictures(self) -> Tensor:
        """All of them at once."""
        return self._spool.read(self._indices)

    def batches(self, size: int) -> Iterator[Tensor]:
        return (self._spool.read(self._indices[start : start + size]) for start in range(0, len(self), size))

    def only(self, kept: Sequence[bool]) -> "Examples":
        return replace(
            self, _indices=list(compress(self._indices, kept)), captions=tuple(compress(self.captions, kept))
        )

    def at_most(self, count: int, seed: int = 0) -> "Examples":
        """A random choice, in the old order."""
        return self.only((torch.randperm(len(self), generator=torch.Generator().manual_seed(seed)) < count).tolist())

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(ascii(self.captions).encode())
        for pictures in self.batches(1):
            digest.update(pictures.numpy().data)
        return digest.hexdigest()[:16]
