"""Negative Prompt: the concept takes the empty prompt's place in classifier-free guidance."""

from dataclasses import dataclass

from ..core.errors import CCEError
from .defence import Guard


@dataclass(frozen=True)
class NegativePrompt(Guard):
    @property
    def name(self) -> str:
        return "np"

    @property
    def negative_prompt(self) -> str:
        return self.concept

    def require_effect(self, scale: float) -> None:
        if scale <= 1:
            raise CCEError(
                f"Negative Prompt keeps nothing out at a guidance scale (cfg) of {scale:g}. Use more than 1."
            )
