"""A learned word, and its file: one [vectors, width] tensor keyed by the token, as all three hosts read it."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from .errors import CCEError
from .files import safe_name
from .tensor_files import TensorFile, read_tensor_file, write_tensor_file

WEB_UI_KEY = "string_to_param.*"
log = logging.getLogger("cce")


@dataclass(frozen=True)
class Embedding:
    token: str
    vectors: Tensor
    record: dict[str, Any] = field(default_factory=dict)  # how it was made

    def save(self, path: Path, overwrite: bool = False) -> None:
        write_tensor_file(path, {self.token: self.vectors}, "embedding", self.record, overwrite)

    def require_fit(self, width: int, fingerprint: str) -> None:
        if self.vectors.shape[1] != width:
            raise CCEError(
                f"The embedding {self.token} is {self.vectors.shape[1]} wide, but this model's words are {width} wide: "
                "it is for another model family."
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
    if WEB_UI_KEY in names or names == {"clip_l", "clip_g"}:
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
    if "clip_g" in file.tensors:
        raise CCEError(f"{path} is an SDXL embedding, and CCE supports Stable Diffusion 1.x only.")
    key = WEB_UI_KEY if WEB_UI_KEY in file.tensors else next(iter(file.tensors))
    vectors = file.tensors[key].read().float().clone()
    if vectors.numel() == 0 or not vectors.isfinite().all():
        raise CCEError(f"The embedding {path} is empty or holds values that are not finite.")
    token = token_for(path.stem) if key in (WEB_UI_KEY, "emb_params", "clip_l", "") else key
    return Embedding(token, vectors.reshape(-1, vectors.shape[-1]), file.record())
