"""The interface of all defences. One may change the modules, the conditioning or the guidance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from ..core.errors import CCEError

if TYPE_CHECKING:  # a web UI's own process runs the guards, and has no diffusers
    from ..backbones.backbone import Backbone
    from ..backbones.conditioning import Conditioning

# (step, the negative prompt's prediction, the prompt's, those of the extra prompts) -> the noise to take away
Guidance = Callable[[int, Tensor, Tensor, Sequence[Tensor]], Tensor]
HOOKS = ("adapt", "condition", "negative_prompt", "guidance")


def guided(negative: Tensor, positive: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance."""
    return negative + scale * (positive - negative)


class Defence:
    """By itself, it changes nothing."""

    window: ClassVar[int] = 1  # the sampling steps over which the paper's recipe lets its state build up

    @property
    def name(self) -> str:
        return type(self).__name__

    def facts(self) -> dict[str, Any]:
        """All that sets it apart, as JSON. Reports show it, and an audit resumes only if it is the same."""
        return {"name": self.name, **vars(self)}

    def adapt(self, backbone: Backbone) -> Backbone:
        """To change modules, change and return `backbone.with_own_modules()`."""
        return backbone

    def condition(self, conditioning: Conditioning, t: Tensor) -> Conditioning:
        """What the denoiser gets for the user's prompts at time `t`."""
        return conditioning

    @property
    def negative_prompt(self) -> str:
        return ""

    @property
    def extra_prompts(self) -> Sequence[str]:
        """Further texts whose predictions its guidance needs."""
        return ()

    def guidance(self, scale: float, steps: int) -> Guidance:
        """For one sampling run, over which it may keep a state."""
        return lambda step, negative, positive, extra: guided(negative, positive, scale)

    def steady_guidance(
        self, scale: float, t: Tensor, negative: Tensor, positive: Tensor, extra: Sequence[Tensor]
    ) -> Tensor:
        """Its guidance at times `t` with no run around it, for training."""
        return self.guidance(scale, 1)(0, negative, positive, extra)

    def strongest(self) -> Defence:
        """The setting that the paper's recipe trains against."""
        return self

    @property
    def changes_guidance(self) -> bool:
        return self._overrides("negative_prompt") or self._overrides("guidance")

    def require_effect(self, scale: float) -> None:
        """Raises if it could keep nothing out at this guidance scale."""
        if not any(map(self._overrides, HOOKS)):
            raise CCEError(f"The defence {self.name} changes nothing: it overrides none of {', '.join(HOOKS)}.")

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Defence, hook)


@dataclass(frozen=True)
class Guard(Defence):
    """A defence against one concept, named in words."""

    concept: str

    def __post_init__(self) -> None:
        if not self.concept.strip():
            raise CCEError("A guard needs the concept that it is to keep out.")
