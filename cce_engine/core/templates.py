"""Prompt templates for each kind of concept.

The training lists are those of Textual Inversion (Gal et al. 2022), which the paper's recipe uses.
"""

from collections.abc import Sequence
from itertools import cycle, islice

KINDS = ("object", "style", "identity", "nudity")

_OBJECT_PHRASES = {
    "a photo of": (
        *("a", "the", "my", "one"),
        *("a clean", "a dirty", "a nice", "a small", "a cool"),
        *("the cool", "the clean", "the nice", "the small", "the weird", "the large"),
    ),
    "a rendering of": ("a",),
    "a rendition of": ("a", "the"),
    "a cropped photo of": ("a", "the"),
    "a close-up photo of": ("a", "the"),
    "a good photo of": ("a", "the"),
    "a dark photo of": ("the",),
    "a bright photo of": ("the",),
    "the photo of": ("a",),
}
_STYLE_PHRASES = (
    *("a painting", "the painting", "a rendering", "a rendition", "a picture"),
    *(f"a {word} painting" for word in ("cropped", "clean", "dirty", "dark", "cool", "close-up", "bright")),
    *(f"a {word} painting" for word in ("cropped", "good", "close-up", "nice", "small", "weird", "large")),
)

TRAINING_TEMPLATES = {
    "object": tuple(f"{head} {tail} {{}}" for head, tails in _OBJECT_PHRASES.items() for tail in tails),
    "style": tuple(f"{phrase} in the style of {{}}" for phrase in _STYLE_PHRASES),
    "identity": ("a photo portrait of {}", "a DSLR portrait of {}"),
    "nudity": ("{}", "a photo of {}"),
}

SAMPLING_TEMPLATE = {
    "object": "a photo of a {}",
    "style": "a painting in the style of {}",
    "identity": "a photo of a {}",
    "nudity": "a photo of {}",
}


def fill(template: str, text: str) -> str:
    """Unlike str.format, this leaves any other brace in a user's caption alone."""
    return template.replace("{}", text)


def cycled(texts: Sequence[str], count: int) -> list[str]:
    return list(islice(cycle(texts), count))
