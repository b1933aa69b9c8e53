"""Files of tensors, told apart by content and read one tensor at a time. Reading never runs a file's code."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..core.errors import CCEError, first_line
from .outputs import writing

FORMAT_VERSION = 1
TRUST_VARIABLE = "CCE_TRUST_PICKLE"
# Pages of a mapped file count as memory until it is unmapped, so it is mapped anew after this many bytes.
REMAP_BYTES = 1 << 28
MAX_NESTING = 6
# Training bookkeeping that sits beside the weights in Lightning checkpoints.
BOOKKEEPING = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that takes no memory until it is read. What `read` returns must not be changed in place."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "LazyTensor":
        return LazyTensor(tuple(tensor.shape), lambda: tensor)

    def reshaped(self, shape: tuple[int, ...]) -> "LazyTensor":
        return self if shape == self.shape else LazyTensor(shape, lambda: self.read().reshape(shape))


Weights = dict[str, LazyTensor]


@dataclass(frozen=True)
class TensorFile:
    """Nested dictionaries are flattened, with dots between the keys."""

    name: str
    container: str
    tensors: Weights
    metadata: dict[str, str] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        """What CCE wrote in the header; empty for files from elsewhere."""
        if "cce_format" not in self.metadata:
            return {}
        try:
            version = int(self.metadata["format_version"])
            record = {key: json.loads(text) if text.startswith("{") else text for key, text in self.metadata.items()}
        except (KeyError, ValueError):
            raise CCEError(f"The header of {self.name} is damaged.") from None
        if version > FORMAT_VERSION:
            raise CCEError(f"{self.name} has format version {version}, which needs a newer release of CCE.")
        record.pop("format", None)
        return record | {"format_version": version}


def write_tensor_file(
    path: Path, tensors: Mapping[str, Tensor], kind: str, record: Mapping[str, Any], overwrite: bool = False
) -> None:
    """`record` holds dictionaries and plain identifiers; users' text goes inside the dictionaries."""
    header = {key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()}
    header |= {"format": "pt", "cce_format": kind, "format_version": str(FORMAT_VERSION)}
    with writing(path, overwrite) as draft:
        draft.touch()
        usual_mode = draft.stat().st_mode
        try:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, draft, header)
        except SafetensorError as error:
            raise CCEError(f"Cannot write {path}: {first_line(error)}") from None
        draft.chmod(usual_mode)  # safetensors leaves the file readable by its owner alone


def read_tensor_file(path: Path) -> TensorFile:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise CCEError(f"Cannot read {path}: {error.strerror or error}.") from None
    if start[8:9] == b"{" and start[5:8] == bytes(3):
        return _read_safetensors(path)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return _read_pickle(path, mappable=start.startswith(b"PK"))
    if start.startswith(b"version https://git-lfs"):
        raise CCEError(f"{path} is a Git LFS pointer, not the file itself: fetch it with `git lfs pull`.")
    if start.lstrip().startswith(b"<"):
        raise CCEError(f"{path} is a web page, not a file of weights: the download went wrong.")
    raise CCEError(f"{path} is " + ("neither a safetensors nor a PyTorch file." if start else "empty."))


class _MappedFile:
    def __init__(self, open_file: Callable[[], Callable[[str], Tensor]]) -> None:
        self._open_file = open_file
        self._get: Callable[[str], Tensor] | None = None
        self._bytes_read = 0

    def read(self, name: str) -> Tensor:
        if self._get is None or self._bytes_read > REMAP_BYTES:
            self._get, self._bytes_read = self._open_file(), 0
        tensor = self._get(name)
        self._bytes_read += tensor.numel() * tensor.element_size()
        return tensor

    def lazy(self, shapes: Mapping[str, Any]) -> Weights:
        return {name: LazyTensor(tuple(shape), partial(self.read, name)) for name, shape in shapes.items()}


def _read_safetensors(path: Path) -> TensorFile:
    def open_file() -> Any:
        try:
            return safe_open(str(path), "pt")
        except (SafetensorError, OSError) as error:
            raise CCEError(f"{path} is truncated or damaged ({first_line(error)}).") from None

    file = open_file()
    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    tensors = _MappedFile(lambda: open_file().get_tensor).lazy(shapes)
    return TensorFile(path.name, "safetensors", tensors, file.metadata() or {})


def _read_pickle(path: Path, mappable: bool) -> TensorFile:
    if torch.__version__ < "2.10" and os.environ.get(TRUST_VARIABLE) != "1":  # a TorchVersion compares as a version
        raise CCEError(
            f"{path} is a pickle file, and torch {torch.__version__} cannot open those safely (CVE-2025-32434, "
            f"CVE-2026-24747). Use torch 2.10 or newer, or set {TRUST_VARIABLE}=1 if you trust the file."
        )
    tensors = _unpickle(path, mappable)
    if not tensors:
        raise CCEError(f"{path} holds no named tensors.")
    if not mappable:
        return TensorFile(path.name, "pickle", {name: LazyTensor.of(tensor) for name, tensor in tensors.items()})
    mapped = _MappedFile(lambda: _unpickle(path, mappable).__getitem__)
    return TensorFile(path.name, "pickle", mapped.lazy({name: tensor.shape for name, tensor in tensors.items()}))


class _Inert:
    """Takes the place of a bookkeeping object, and does nothing."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _bookkeeping_allowed() -> AbstractContextManager[Any]:
    if torch.__version__ < "2.6":
        return nullcontext()
    return torch.serialization.safe_globals([(_Inert, name) for name in BOOKKEEPING])


def _unpickle(path: Path, mappable: bool) -> dict[str, Tensor]:
    try:
        with _bookkeeping_allowed(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Hosts replace torch.load with their own; this is the original.
            content = torch.serialization.load(str(path), map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and (
            wanted := re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error))
        ):
            raise CCEError(f"{path} holds more than weights: opening it would call {wanted[1]}.") from None
        raise CCEError(f"{path} is truncated or damaged, or not a file of weights.") from error
    return dict(_flattened(content, "", 0))


def _flattened(content: object, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Mapping) and depth < MAX_NESTING:
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value.detach()
            else:
                yield from _flattened(value, f"{prefix}{key}.", depth + 1)
