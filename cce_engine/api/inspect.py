"""`cce inspect`: what a file is, and what it changes."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..core.errors import CCEError, some_of
from ..core.progress import Progress, silent
from ..files.embeddings import is_embedding, load_embedding
from ..files.paths import PathLike
from ..files.tensors import TensorFile
from ..weights.adapters import SPM, adapter_method
from ..weights.checkpoint import Checkpoint
from ..weights.families import FAMILY_BY_TEXT_WIDTH, family_of
from ..weights.fingerprint import fingerprint_of
from ..weights.folders import locate, read_weights
from ..weights.layouts import describe_layout, parts_of
from ..weights.lora import is_lora
from .sources import name_of, open_erasure, open_model, require_files, resolve

BULKY = ("cce_format", "architecture", "schedule", "tokenizer")


def inspect(
    file: PathLike, model: PathLike | None = None, *, weights: str = "auto", progress: Progress = silent
) -> dict[str, Any]:
    """Facts about an embedding, an erasure or a checkpoint. With `model`, also how the two fit together."""
    require_files("inspect", file, model)
    path = locate(resolve(file))
    content = read_weights(path)
    base = None if model is None else open_model(model, weights)
    facts: dict[str, Any] = {"name": name_of(file)}
    if is_embedding(content):
        return facts | _embedding_facts(path, base)
    facts |= _weight_facts(content)
    if base is None:
        return facts
    erasure = open_erasure(file, base, weights, progress)
    changes = sorted(erasure.changes, key=lambda change: -change.relative)
    return facts | {
        "summary": erasure.effect(),
        "changed": erasure.changed,
        "changes": [asdict(change) for change in changes],
    }


def _weight_facts(file: TensorFile) -> dict[str, Any]:
    parts, method = parts_of(file), adapter_method(file)
    if parts <= {"unknown"} and not (method or is_lora(file.tensors) or family_of(file.tensors)):
        found = some_of(file.tensors) or "no tensors"
        raise CCEError(f"{file.name} is no embedding, erasure or checkpoint that CCE knows. It holds {found}.")
    return {
        "type": "checkpoint" if {"UNet", "text encoder", "VAE"} <= parts else "erasure",
        "layout": describe_layout(file),
        "family": family_of(file.tensors),
        "tensors": len(file.tensors),
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        **({"concepts": file.metadata["prompts"]} if method == SPM else {}),
        **_header(file.record()),
    }


def _embedding_facts(path: Path, base: Checkpoint | None) -> dict[str, Any]:
    embedding = load_embedding(path)
    vectors, width = embedding.vectors.shape
    facts = {"type": "embedding", "token": embedding.token, "vectors": vectors, "width": width}
    facts |= {"family": FAMILY_BY_TEXT_WIDTH.get(width), **_header(embedding.record)}
    if base:
        fingerprint, trained_on = fingerprint_of(base), embedding.record.get("model_fingerprint")
        embedding.require_fit(base.architecture.text_widths, fingerprint)
        facts["trained_on_this_model"] = trained_on and trained_on == fingerprint
    return facts


def _header(record: dict[str, Any]) -> dict[str, Any]:
    return {"header": {key: value for key, value in record.items() if key not in BULKY}} if record else {}
