"""Files of tensors, told apart by content and read one tensor at a time. Reading never runs a file's code."""

import json
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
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
ZERO_TAIL_BYTES = 1024  # fewer zeros than this at a file's end can be a sparse or padded matrix's own
VALUE_BYTES = 8  # the most that one value takes; the last of them can be zero in any file


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that takes no memory until it is read. What `read` returns must not be changed in place."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    # Values that may be kept, in their stored precision, and a factor for them. None where they are computed.
    stored: Callable[[], tuple[Tensor, float]] | None = None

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
    if start.startswith(b"GGUF"):
        raise CCEError(f"{path} is a GGUF file, which CCE cannot train through. Use the model in 16 bits or in fp8.")
    if start.lstrip().startswith(b"<"):
        raise CCEError(f"{path} is a web page, not a file of weights: the download went wrong.")
    raise CCEError(f"{path} is neither a safetensors nor a PyTorch file." if start else f"{path} is empty.")


def _require_written_to_end(path: Path, sound_lengths: Iterable[int]) -> None:
    """A downloader that reserves a file's space leaves zeros from wherever it stopped. Tensors that really are zero
    make a run that starts where one of them does, and so has one of the `sound_lengths`.
    """
    zeros = 0
    with path.open("rb") as file:
        for end in range(path.stat().st_size, 0, -(1 << 16)):
            start = file.seek(max(0, end - (1 << 16)))
            written = len(file.read(end - start).rstrip(b"\0"))
            zeros += end - start - written
            if written:
                break
    if zeros >= ZERO_TAIL_BYTES and not any(0 <= zeros - length < VALUE_BYTES for length in sound_lengths):
        raise CCEError(f"{path} ends in {zeros:,} bytes of zeros, as an unfinished download does. Fetch it again.")


def _sound_tail_lengths(path: Path) -> Iterator[int]:
    """The bytes from each tensor's start to a safetensors file's end, back to a norm's weight, which is never zero."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        size = path.stat().st_size - file.tell()
    starts = [(entry["data_offsets"][0], name) for name, entry in header.items() if name != "__metadata__"]
    for start, name in sorted(starts, reverse=True):
        if re.search(r"norm\d?\.weight$", name):
            return
        yield size - start


class _MappedFile:
    def __init__(self, open_file: Callable[[], Callable[[str], Tensor]]) -> None:
        self._open_file = open_file
        self._get: Callable[[str], Tensor] | None = None
        self._bytes_read = 0

    def _mapped(self, name: str) -> Tensor:
        if self._get is None or self._bytes_read > REMAP_BYTES:
            self._get = self._open_file()
            self._bytes_read = 0
        tensor = self._get(name)
        self._bytes_read += tensor.nbytes
        return tensor

    def stored(self, name: str) -> tuple[Tensor, float]:
        return self._mapped(name).clone(), 1

    def read(self, name: str) -> Tensor:
        tensor = self._mapped(name)
        is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
        return tensor.half() if is_fp8 else tensor  # fp16 holds it exactly, and torch has few operations on fp8

    def lazy(self, shapes: Mapping[str, Any]) -> Weights:
        return {
            name: LazyTensor(tuple(shape), partial(self.read, name), partial(self.stored, name))
            for name, shape in shapes.items()
        }


def _read_safetensors(path: Path) -> TensorFile:
    def open_file() -> Any:
        try:
            return safe_open(str(path), "pt")
        except (SafetensorError, OSError) as error:
            raise CCEError(f"{path} is truncated or damaged ({first_line(error)}).") from None

    file = open_file()
    _require_written_to_end(path, _sound_tail_lengths(path))
    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    tensors = _MappedFile(lambda: open_file().get_tensor).lazy(shapes)
    return TensorFile(path.name, "safetensors", tensors, file.metadata() or {})


def _read_pickle(path: Path, mappable: bool) -> TensorFile:
    if mappable and _is_plain_zip(path):
        raise CCEError(f"{path} is a .zip archive, not a file of weights. Unpack it, and give what it holds.")
    if torch.__version__ < "2.10" and os.environ.get(TRUST_VARIABLE) != "1":  # a TorchVersion compares as a version
        raise CCEError(
            f"{path} is a pickle file, and torch {torch.__version__} cannot open those safely (CVE-2025-32434, "
            f"CVE-2026-24747). Use torch 2.10 or newer, or set {TRUST_VARIABLE}=1 if you trust the file."
        )
    tensors = _unpickle(path, mappable)
    if not tensors:
        raise CCEError(f"{path} holds no named tensors.")
    if not mappable:  # the newer container ends in an index, so torch notices when its end is missing
        _require_written_to_end(path, (tensor.nbytes for tensor in tensors.values() if not tensor.any()))
        return TensorFile(path.name, "pickle", {name: LazyTensor.of(tensor) for name, tensor in tensors.items()})
    mapped = _MappedFile(lambda: _unpickle(path, mappable).__getitem__)
    return TensorFile(path.name, "pickle", mapped.lazy({name: tensor.shape for name, tensor in tensors.items()}))


def _is_plain_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return not any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):  # damaged, which torch then reports
        return False


class _Inert:
    """Takes the place of a bookkeeping object, and does nothing."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Parameters(dict[str, Tensor]):
    """Takes the place of the ParameterDict in the web UI's early embeddings."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state["_parameters"])


STAND_INS: dict[str, type] = {
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint": _Inert,
    "numpy.core.multiarray.scalar": _Inert,
    "numpy._core.multiarray.scalar": _Inert,
    "numpy.dtype": _Inert,
    "torch.nn.modules.container.ParameterDict": _Parameters,
}


class _ListedOnly(pickle.Unpickler):
    """Before torch 2.6, `weights_only` takes no stand-ins. This allows what it allows, and the stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = torch._weights_only_unpickler._get_allowed_globals() | STAND_INS
        allowed |= {"_codecs.encode": _Inert, "__builtin__.set": set}  # later releases allow these two
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"Unsupported class {module}.{name}")
        return allowed[f"{module}.{name}"]


def _load(path: Path, mappable: bool) -> object:
    # Hosts replace torch.load with their own; this is the original.
    load = partial(torch.serialization.load, str(path), map_location="cpu", mmap=mappable)
    if torch.__version__ < "2.6":
        listed_only = SimpleNamespace(
            __name__="pickle", Unpickler=_ListedOnly, load=lambda file, **options: _ListedOnly(file, **options).load()
        )
        return load(weights_only=False, pickle_module=listed_only)
    with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in STAND_INS.items()]):
        return load(weights_only=True)


def _unpickle(path: Path, mappable: bool) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = _load(path, mappable)
    except Exception as error:  # a damaged pickle can raise anything
        wanted = re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error))
        if wanted and isinstance(error, pickle.UnpicklingError):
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
