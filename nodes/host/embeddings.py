"""Saving an embedding for the host, and making sure that prompts really use it."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...cce_engine.core.errors import CCEError
from ...cce_engine.files.embeddings import Embedding, token_for
from .listings import roots
from .saving import save_as_new

MENTION = re.compile(r"embedding:([^\s,:()]*)", re.IGNORECASE)
PLAIN_NAME = re.compile(r"[\w-]+(?:[./\\][\w-]+)*|")


def save_embedding(embedding: Embedding, wanted: str) -> str:
    return save_as_new(
        roots("embeddings"), wanted, lambda path: replace(embedding, token=token_for(path.stem)).save(path)
    )


class CheckedTokenizer:
    """The host's tokenizer, but an embedding works beside any punctuation and one that cannot work is an error."""

    def __init__(self, tokenizer: Any, files: dict[str, str]) -> None:
        self.unchecked: Any = getattr(tokenizer, "unchecked", tokenizer)
        self.files: dict[str, str] = getattr(tokenizer, "files", {}) | files

    def __getattr__(self, name: str) -> Any:
        if name == "unchecked":  # not set yet while a copy is being made
            raise AttributeError(name)
        return getattr(self.unchecked, name)

    def tokenize_with_weights(self, text: str, *arguments: Any, **options: Any) -> Any:
        for name, file in self.files.items():
            text = text.replace(token_for(name), f" embedding:{file} ")
        return self.unchecked.tokenize_with_weights(MENTION.sub(self._checked, text), *arguments, **options)

    def _checked(self, mention: re.Match[str]) -> str:
        """The name is the plain part of what follows, or if no file has that name, all of it."""
        for name in filter(None, (PLAIN_NAME.findall(mention[1])[0], mention[1])):
            word = f"embedding:{self.files.get(name.removesuffix('.safetensors'), name)}"
            if self._is_readable(word):
                return f" {word} {MENTION.sub(self._checked, mention[1].removeprefix(name))}"
        raise CCEError(f"The prompt has {mention[0]}, but no readable embedding has that name.")

    def _is_readable(self, word: str) -> bool:
        for letter, chunks in self.unchecked.tokenize_with_weights(word).items():
            widths = {token.shape[-1] for chunk in chunks for token, *_ in chunk if isinstance(token, Tensor)}
            if not widths:
                return False
            if widths != {wanted := getattr(self.unchecked, f"clip_{letter}").embedding_size}:
                raise CCEError(f"{word} is {widths.pop()} wide, but this model's words are {wanted} wide.")
        return True


def checked(clip: Any, files: dict[str, str] | None = None) -> Any:
    """`files` maps the names that prompts may use to the files that they mean."""
    clip = clip.clone()
    clip.tokenizer = CheckedTokenizer(clip.tokenizer, files or {})
    return clip
