"""A concept, and the prompts that ask a model for it."""

import re
from dataclasses import dataclass

from .choices import MAX_TEXT
from .errors import CCEError, require_choice
from .templates import KINDS, SAMPLING_TEMPLATE, fill

# How many examples the paper's Appendix A uses. Its nudity runs use a prompt list instead.
EXAMPLE_COUNTS = {"object": 30, "style": 6, "identity": 25, "nudity": 30}


@dataclass(frozen=True)
class Concept:
    name: str
    kind: str = "object"

    def __post_init__(self) -> None:
        require_choice("kind of concept", self.kind, KINDS)
        object.__setattr__(self, "name", " ".join(self.name.split()))
        if not 0 < len(self.name) <= MAX_TEXT:
            raise CCEError(f"Name the concept, in at most {MAX_TEXT:,} characters.")

    @staticmethod
    def named(text: str, kind: str) -> "Concept":
        """`style:Monet` names its own kind."""
        own_kind, _, name = text.partition(":")
        is_named = name.strip() and own_kind.strip().lower() in KINDS
        return Concept(name, own_kind.strip().lower()) if is_named else Concept(text, kind)

    @property
    def is_private(self) -> bool:
        """Whether its pictures must be neither shown nor kept."""
        return self.kind == "nudity"

    def prompt(self, token: str | None = None) -> str:
        """The paper's prompt for drawing the concept, by its name or by a learned token."""
        return fill(SAMPLING_TEMPLATE[self.kind], token or self.name)

    def template_from(self, caption: str) -> str:
        """The token goes where a caption has {}, or else the concept's name, or else in front, as in the paper."""
        if "{}" in caption:
            return caption
        template = re.sub(rf"(?<!\w){re.escape(self.name)}(?!\w)", "{}", caption, flags=re.IGNORECASE)
        return template if "{}" in template else f"{{}} {caption}"
