"""A learned word, and its file: one [vectors, width] tensor keyed by the token, or one for each of two encoders."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import CCEError
from .paths import safe_name
from .tensors import TensorFile, read_tensor_file, write_tensor_file

WEB_UI_KEY = "string_to_param.*"
FIRST_KEY, SECOND_KEYS = "clip_l", ("clip_g", "t5xxl")
log = logging.getLogger("cce")


@dataclass(frozen=True)
class Embedding:
    token: str
    vectors: Tensor
    record: dict[str, Any] = field(default_factory=dict)  # how it was made
    first_width: int | None = None  # where in each vector a second encoder's part begins
    second_key: str = SECOND_KEYS[0]

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.vectors.tensor_split([self.first_width] if self.first_width else [], 1)

    def save(self, path: Path, overwrite: bool = False) -> None:
        keys = [FIRST_KEY, self.second_key] if self.first_width else [self.token]
        word = {"word": {"token": self.token}} if self.first_width else {}
        tensors = {key: part.clone() for key, part in zip(keys, self.parts, strict=True)}
        write_tensor_file(path, tensors, "embedding", self.record | word, overwrite)

    def require_fit(self, widths: tuple[int, ...], fingerprint: str) -> None:
        if (own := tuple(part.shape[1] for part in self.parts)) != widths:
            raise CCEError(
                f"The embedding {self.token} is {' + '.join(map(str, own))} wide, but this model's words are "
                f"{' + '.join(map(str, widths))} wide: it is for another model family."
            )
        if self.record.get("model_fingerprint", fingerprint) != fingerprint:
            log.warning(
                "The embedding %s was trained on another model (fingerprint %s; this one is %s).",
                self.token,
                self.record["model_fingerprint"],
                fingerprint,
            )


def token_for(name: str) -> str:
    """The angle brackets keep the token out of every vocabulary, which diffusers insists on."""
    return f"<{safe_name(name)}>"


def is_embedding(file: TensorFile) -> bool:
    names = set(file.tensors)
    if WEB_UI_KEY in names or any(names == {FIRST_KEY, key} for key in SECOND_KEYS):
        return True
    if len(names) != 1:
        return False
    ((name, tensor),) = file.tensors.items()
    is_weight = name.endswith((".weight", ".bias")) or name in ("embed", "state_dict.embed")
    return not is_weight and len(tensor.shape) in (1, 2)


def load_embedding(path: Path) -> Embedding:
    """Reads our files, and those of diffusers, the web UI and kohya's trainer."""
    file = read_tensor_file(path)
    if not is_embedding(file):
        found = "a LoRA" if any("lora" in name for name in file.tensors) else f"{len(file.tensors):,} other tensors"
        raise CCEError(f"{path} is not an embedding: it holds {found}.")
    keys = [WEB_UI_KEY] if WEB_UI_KEY in file.tensors else sorted(file.tensors, key=FIRST_KEY.__ne__)
    parts = [file.tensors[key].read().float() for key in keys]
    if not all(part.ndim and part.numel() and part.isfinite().all() for part in parts):
        raise CCEError(f"The embedding {path} is empty or holds values that are not finite.")
    parts = [part.reshape(-1, part.shape[-1]) for part in parts]
    if len(parts[0]) != len(parts[-1]):
        raise CCEError(
            f"The embedding {path} has {len(parts[0])} vectors for one encoder and {len(parts[1])} for the other."
        )
    is_unnamed = keys[0] in (WEB_UI_KEY, "emb_params", FIRST_KEY, *SECOND_KEYS, "clip_h", "")
    record = file.record()
    word = record.pop("word", None)
    token = (isinstance(word, dict) and word.get("token")) or (token_for(path.stem) if is_unnamed else keys[0])
    embedding = Embedding(str(token), torch.cat(parts, 1), record)
    return replace(embedding, first_width=parts[0].shape[1], second_key=keys[1]) if parts[1:] else embedding
