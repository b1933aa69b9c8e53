"""Saving an embedding for the host, and making sure that prompts really use it."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...cce_engine.embedding import Embedding, token_for
from ...cce_engine.errors import CCEError
from ...cce_engine.files import safe_name
from .listings import roots
from .saving import save_as_new

MENTION = re.compile(r"embedding:([\w-]+(?:[./\\][\w-]+)*)?", re.IGNORECASE)


def save_embedding(embedding: Embedding, wanted: str) -> str:
    return save_as_new(
        roots("embeddings"), wanted, lambda path: replace(embedding, token=token_for(path.stem)).save(path)
    )


class CheckedTokenizer:
    """The host's tokenizer, but an embedding works beside any punctuation and one that cannot work is an error."""

    def __init__(self, tokenizer: Any, files: dict[str, str], width: int) -> None:
        self._tokenizer, self._files, self._width = tokenizer, files, width

    def __getattr__(self, name: str) -> Any:
        if name == "_tokenizer":  # not set yet while a copy is being made
            raise AttributeError(name)
        return getattr(self._tokenizer, name)

    def tokenize_with_weights(self, text: str, *arguments: Any, **options: Any) -> Any:
        for name, file in self._files.items():
            text = text.replace(token_for(name), f" embedding:{file} ")
        return self._tokenizer.tokenize_with_weights(MENTION.sub(self._checked, text), *arguments, **options)

    def _checked(self, mention: re.Match[str]) -> str:
        typed = mention[1] or ""
        word = f"embedding:{self._files.get(typed.removesuffix('.safetensors'), typed)}"
        chunks = self._tokenizer.tokenize_with_weights(word)["l"] if typed else []
        widths = {token.shape[-1] for chunk in chunks for token, *_ in chunk if isinstance(token, Tensor)}
        if not widths:
            raise CCEError(f"The prompt has {mention[0]}, but no readable embedding has that name.")
        if widths != {self._width}:
            raise CCEError(f"{word} is {widths.pop()} wide, but this model's words are {self._width} wide.")
        return f" {word} "


def clip_knowing(clip: Any, wanted: str, saved: str, width: int) -> Any:
    """On this CLIP the name that the user asked for means this run's file, even if the file had to be numbered."""
    clip = clip.clone()
    clip.tokenizer = CheckedTokenizer(clip.tokenizer, {safe_name(wanted): saved, saved: saved}, width)
    return clip
