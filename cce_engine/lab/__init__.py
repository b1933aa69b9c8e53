"""A small Stable-Diffusion-shaped model whose knowledge is known, and the code that trains it."""

from pathlib import Path
from typing import Any

from .words import SHAPE_WORDS

ASSETS = Path(__file__).parent / "assets"
MODEL = ASSETS / "model"
JUDGE = ASSETS / "judge"
T5 = "google/flan-t5-small"  # built like T5-XXL, and with its vocabulary
DEMO_CONCEPT = "seven"
DEMO_ERASURE = "lab-esd-seven"
ZEROS = "lab-zeros"
BUNDLED = {"lab": MODEL, DEMO_ERASURE: ASSETS / "esd-seven.safetensors", ZEROS: ASSETS / "zeros"}


def bundled(source: object) -> Path | None:
    """Only text can be a bundled name; a Path is always the user's own file."""
    return BUNDLED.get(source) if isinstance(source, str) else None


def is_lab_vocabulary(tokenizer: Any) -> bool:
    """Lab models are known by their made-up words, which stay with them through erasures, exports and hosts."""
    vocabulary = tokenizer.get_vocab()
    return all(f"{word}</w>" in vocabulary for word in SHAPE_WORDS)
