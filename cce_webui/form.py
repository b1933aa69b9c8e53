"""The tab's fields, and the engine's messages in their words. This imports no host."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cce_engine.core.errors import reworded
from cce_engine.files.tensors import TRUST_VARIABLE

NONE = "none"
MAIN_PROBE = "embedding"  # it always runs
LABELS = {
    "model": "Checkpoint",
    "erased": "Erasure",
    "guard": "Guard",
    "concept": "Concept",
    "kind": "Kind",
    "name": "Embedding name",
    "alias": "Other words for the concept",
    "probes": "Further probes",
    "judge": "Judge",
    "vectors": "Vectors",
    "steps": "Updates",
    "batch_size": "Batch",
    "count": "Pictures an arm",
    "budget": "Budget",
    "resolution": "Resolution",
    "seed": "Seed",
    "weights": "EMA or plain weights",
    "trusts_pickles": "I trust these .ckpt and .pt files",
    "images": "Example pictures",
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


CONTROLS = {flag_of(name): f"the field “{label}”" for name, label in LABELS.items()} | {
    "--judge-weights": "the web UI's models/dlib folder",
    "--dtype": "precision (start Automatic1111 with --no-half, or Forge with --all-in-fp32)",
}


@dataclass(frozen=True)
class Form:
    """A field has the name of the command's option. Numbers at 0 leave the choice to the command."""

    model: str
    erased: str
    guard: str
    concept: str
    kind: str
    name: str
    alias: str
    probes: list[str]
    judge: str
    vectors: int
    steps: int
    batch_size: int
    count: int
    budget: float
    resolution: int
    seed: int
    weights: str
    trusts_pickles: bool
    images: list[Any] | None = None

    def files(self) -> list[Path]:
        return [Path(getattr(upload, "name", upload)) for upload in self.images or ()]

    def aliases(self) -> list[str]:
        return [line.strip() for line in self.alias.splitlines() if line.strip()]

    def shown(self, names: Iterable[str]) -> dict[str, str]:
        """By their labels, less those that are empty or automatic."""
        values = vars(self) | {"images": len(self.files())}
        values |= {"alias": "; ".join(self.aliases()), "probes": ", ".join(self.probes)}
        return {LABELS[name]: str(values[name]) for name in names if values[name] and values[name] != "auto"}

    def variables(self) -> dict[str, str]:
        return {TRUST_VARIABLE: "1"} if self.trusts_pickles else {}


def in_tab_words(message: str, uploads: Path | None = None) -> str:
    """`uploads` is the temporary folder of the example pictures, whose name means nothing to the user."""
    if uploads:
        message = message.replace(f"{uploads}{os.sep}", "").replace(str(uploads), CONTROLS["--images"])
    return reworded(message.replace(f"set {TRUST_VARIABLE}=1", f"tick “{LABELS['trusts_pickles']}”"), CONTROLS)
