"""Saving an embedding for the host, and making sure that prompts really use it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ...cce_engine.core.errors import CCEError
from ...cce_engine.files.embeddings import Embedding, load_embedding, token_for
from ...cce_engine.files.paths import safe_name
from .listings import roots
from .saving import save_once

MENTION = re.compile(r"embedding:([^\s,:()]*)", re.IGNORECASE)
TOKEN = re.compile(r"<([^<>\s]+)>")
PLAIN_NAME = re.compile(r"[\w-]+(?:[./\\][\w-]+)*|")


def save_embedding(embedding: Embedding, wanted: str) -> Path:
    return save_once(
        roots("embeddings"),
        wanted,
        save=lambda path: replace(embedding, token=token_for(path.stem)).save(path),
        is_same=lambda path: load_embedding(path).vectors.equal(embedding.vectors),
    )


def _spelling(name: str) -> str:
    """Names that saving cannot tell apart, such as "Seven_v1.5" and "seven_v1-5", are one name in a prompt too."""
    return safe_name(name.removesuffix(".safetensors")).casefold()


class CheckedTokenizer:
    """The host's tokenizer, but an embedding works beside any punctuation and one that cannot work is an error."""

    def __init__(self, tokenizer: Any, files: dict[str, str]) -> None:
        self.unchecked: Any = getattr(tokenizer, "unchecked", tokenizer)
        self.files: dict[str, str] = getattr(tokenizer, "files", {}) | {
            _spelling(name): file for name, file in files.items()
        }

    def __getattr__(self, name: str) -> Any:
        if name == "unchecked":  # not set yet while a copy is being made
            raise AttributeError(name)
        return getattr(self.unchecked, name)

    def tokenize_with_weights(self, text: str, *arguments: Any, **options: Any) -> Any:
        text = TOKEN.sub(self._as_mention, text)
        return self.unchecked.tokenize_with_weights(MENTION.sub(self._checked, text), *arguments, **options)

    def _as_mention(self, token: re.Match[str]) -> str:
        file = self.files.get(_spelling(token[1]))
        return f" embedding:{file} " if file else token[0]

    def _checked(self, mention: re.Match[str]) -> str:
        """The name is the plain part of what follows, or if no file has that name, all of it."""
        for name in filter(None, (PLAIN_NAME.findall(mention[1])[0], mention[1])):
            word = f"embedding:{self.files.get(_spelling(name), name)}"
            if self._is_readable(word):
                return f" {word} {MENTION.sub(self._checked, mention[1].removeprefix(name))}"
        raise CCEError(f"The prompt has {mention[0]}, but no readable embedding has that name.")

    def _is_readable(self, word: str) -> bool:
        for letter, chunks in self.unchecked.tokenize_with_weights(word).items():
            widths = {token.shape[-1] for chunk in chunks for token, *_ in chunk if isinstance(token, Tensor)}
            if not widths:
                return False
            tokenizer = getattr(self.unchecked, f"clip_{letter}", None) or getattr(self.unchecked, letter)
            if widths != {wanted := tokenizer.embedding_size}:
                raise CCEError(f"{word} is {widths.pop()} wide, but this model's words are {wanted} wide.")
        return True


def checked(clip: Any, files: dict[str, str] | None = None) -> Any:
    """`files` maps the names that prompts may use to the files that they mean."""
    clip = clip.clone()
    clip.tokenizer = CheckedTokenizer(clip.tokenizer, files or {})
    return clip
