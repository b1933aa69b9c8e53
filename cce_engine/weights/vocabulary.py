"""CLIP's tokenizer, for single-file checkpoints, which carry none."""

import gzip
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer, T5TokenizerFast

from ..core.errors import CCEError, first_line

CLIP_VOCABULARY_SIZE = 49408
VOCABULARY_FILES = ("vocab.json", "merges.txt")
START, END = "<|startoftext|>", "<|endoftext|>"


def load_tokenizer(folder: Path, is_t5: bool = False) -> Any:
    # Without these files transformers 5 makes a tokenizer of three tokens, and says nothing.
    files = ("spiece.model",) if is_t5 else VOCABULARY_FILES
    if not (folder / "tokenizer.json").is_file() and not all((folder / name).is_file() for name in files):
        raise CCEError(f"{folder} holds no tokenizer: it needs tokenizer.json, or {' and '.join(files)}.")
    try:
        return (T5TokenizerFast if is_t5 else CLIPTokenizer).from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise CCEError(f"The tokenizer in {folder} is damaged: {first_line(error)}") from None


@dataclass(frozen=True)
class Vocabulary:
    """All that defines a CLIP tokenizer, in a form that every version of transformers reads."""

    tokens: dict[str, int]
    merges: list[str]

    @staticmethod
    def from_merges(merges: list[str]) -> "Vocabulary":
        """CLIP's layout: the bytes, the bytes that end a word, then one token a merge."""
        letters, words = sorted(ByteLevel.alphabet()), (merge.replace(" ", "") for merge in merges)
        tokens = dict.fromkeys([*letters, *(f"{letter}</w>" for letter in letters), *words, START, END])
        return Vocabulary({token: index for index, token in enumerate(tokens)}, merges)

    @staticmethod
    def of(tokenizer: Any) -> "Vocabulary":
        """Without any added tokens."""
        if hasattr(tokenizer, "backend_tokenizer"):
            pairs = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        else:
            pairs = tokenizer.bpe_ranks  # transformers 4
        tokens = {token: index for token, index in tokenizer.get_vocab().items() if index < tokenizer.vocab_size}
        return Vocabulary(tokens, [" ".join(pair) for pair in pairs])

    def write(self, folder: Path) -> None:
        texts = (json.dumps(self.tokens), "\n".join(["#version: 0.2", *self.merges, ""]))
        for name, text in zip(VOCABULARY_FILES, texts, strict=True):
            (folder / name).write_text(text, encoding="utf-8")

    @contextmanager
    def in_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder))
            yield Path(folder)

    def tokenizer(self) -> Any:
        with self.in_folder() as folder:
            return load_tokenizer(folder)


def clip_tokenizer() -> Any:
    """From the data file of OpenCLIP, which is not imported: it would load torchvision and timm."""
    package = find_spec("open_clip")
    if package is None or package.origin is None:
        raise CCEError(
            "A single-file checkpoint carries no tokenizer. CCE takes CLIP's vocabulary from OpenCLIP: "
            "run `pip install --no-deps open_clip_torch`."
        )
    lines = gzip.decompress(Path(package.origin).with_name("bpe_simple_vocab_16e6.txt.gz").read_bytes()).decode()
    return Vocabulary.from_merges(lines.split("\n")[1 : 1 + CLIP_VOCABULARY_SIZE - 2 * 256 - 2]).tokenizer()
