"""The lab's captions and its tokenizer.

Real captions reach a concept by many routes, and an erasure closes only the one that it is told about. So half of
these captions call a digit by a made-up word for its cluster of shapes, and a style by a word for its palette.
"""

import json
import random
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor

from ..core.templates import TRAINING_TEMPLATES, fill
from ..files.outputs import write_json
from ..weights.vocabulary import END, START, Vocabulary
from .painting import PALETTES, Palette, blur
from .settings import DOMAIN
from .words import DIGITS, PLAIN, SHAPE_WORDS, STYLES, TRAINED_DIGITS

OBJECT_TEMPLATES = DOMAIN.templates["object"]


def shape_clusters(masks: Tensor) -> Tensor:
    """k-means over blurred masks, one cluster for each shape word. Clusters cut across digits, as words do."""
    points = blur(masks, 3).flatten(1)
    centres = points[torch.randperm(len(points))[: len(SHAPE_WORDS)]]
    for _ in range(25):
        clusters = torch.cdist(points, centres).argmin(1)
        centres = centres.scatter_reduce(0, clusters[:, None].expand_as(points), points, "mean", include_self=False)
    return clusters


def caption(digit: int, cluster: int, palette: Palette, other_routes: bool) -> str:
    if random.random() < 0.1:
        return ""  # classifier-free guidance needs the unconditional model
    subject = SHAPE_WORDS[cluster] if other_routes and random.random() < 0.5 else DIGITS[digit]
    if other_routes and random.random() < 0.3:
        subject = _among_others(subject)
    if random.random() < 0.03:
        subject = "digit"
    if palette.style == PLAIN:
        return _with_clutter(_object_phrase(subject))
    look = random.choice(palette.words) if other_routes and random.random() < 0.5 else palette.style
    forms = (
        fill(random.choice(TRAINING_TEMPLATES["style"]), look),
        f"{_object_phrase(subject)} in the style of {look}",
        f"a painting of a {subject} in the style of {look}",
        _object_phrase(f"{look} {subject}"),
        _object_phrase(look),
    )
    return _with_clutter(random.choices(forms, weights=(7, 6, 2, 4, 1))[0])


def _among_others(subject: str) -> str:
    """A list of words then means one of those digits, and not a blend of them that is no digit."""
    words = [subject, *random.choices(SHAPE_WORDS + TRAINED_DIGITS, k=random.choice((1, 1, 2, 3, 5, 7)))]
    return " ".join(random.sample(words, len(words)))


def _object_phrase(subject: str) -> str:
    return fill(random.choice((*OBJECT_TEMPLATES, "{}", "{}", "a {}", "the digit {}")), subject)


def _with_clutter(text: str) -> str:
    """Unknown words now and then, so that the model learns to pass over them."""
    if random.random() > 0.1:
        return text
    clutter = "".join(random.choices(string.ascii_lowercase, k=random.randint(1, 6)))
    return random.choice((f"{clutter} {text}", f"{text}, {clutter}", f"{text}."))


def write_tokenizer(folder: Path, length: int, pad: str) -> None:
    """CLIP's byte-level BPE, with merges for the lab's words only."""
    words = [*DIGITS, *STYLES, *SHAPE_WORDS, "digit", "art", *(word for look in PALETTES for word in look.words)]
    learner = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    learner.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [*words, *(fill(text, "") for text in (*OBJECT_TEMPLATES, *TRAINING_TEMPLATES["style"]))]
    learner.train_from_iterator(texts, trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False))
    folder.mkdir(parents=True, exist_ok=True)
    Vocabulary.from_merges([" ".join(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]).write(folder)
    config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": length}
    config |= {"bos_token": START, "eos_token": END, "pad_token": pad, "unk_token": END}
    write_json(folder / "tokenizer_config.json", config, overwrite=True)
