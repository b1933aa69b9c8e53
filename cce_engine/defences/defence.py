"""The interface of all defences. One may change the modules, the conditioning or the guidance."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..core.errors import CCEError
from .passes import Pass, current_pass

if TYPE_CHECKING:  # a web UI's own process runs the guards, and has no diffusers
    from ..backbones.backbone import Backbone
    from ..backbones.conditioning import Conditioning

# (step, the negative prompt's prediction, the prompt's, those of the extra prompts) -> the noise to take away
Guidance = Callable[[int, Tensor, Tensor, Sequence[Tensor]], Tensor]
Reader = Callable[["Conditioning"], Mapping[str, Tensor]]  # prompts -> tensors with a row for each
HOOKS = ("adapt", "condition", "negative_prompt", "guidance")


class Encoder(Protocol):
    """A backbone, or a host's text encoder."""

    def condition(self, prompts: Sequence[str]) -> Conditioning: ...

    def condition_ids(self, ids: Tensor, vectors: Tensor | None = None) -> Conditioning: ...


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
        """What reports show of it."""
        return {"name": self.name} | {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def current_pass(self) -> Pass:
        """The prompt and the step, for `condition`, the guidance and hooks in the denoiser."""
        return current_pass()

    def adapt(self, backbone: Backbone) -> Backbone:
        """Hook or replace the modules of `backbone`, which is a copy that shares the weights, and return it."""
        return backbone

    def reader(self, encoder: Encoder) -> Reader:
        """For what is worked out once a prompt. The prompt then carries it, as its `notes`."""
        return lambda prompt: {}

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
        if not self.overrides("guidance"):
            return guided(negative, positive, scale)
        now, rows = self.current_pass, []
        for index, step in enumerate(now.step.tolist()):
            row = slice(index, index + 1)
            with now[row]:
                guidance = self.guidance(scale, now.steps)
                rows.append(guidance(step, negative[row], positive[row], [each[row] for each in extra]))
        return torch.cat(rows)

    def strongest(self) -> Defence:
        """The setting that the paper's recipe trains against."""
        return self

    @property
    def changes_guidance(self) -> bool:
        return self.overrides("negative_prompt") or self.overrides("guidance")

    @property
    def is_built_in(self) -> bool:
        """Only then do its facts tell all that it does."""
        return type(self).__module__.rpartition(".")[0] == __package__

    def require_effect(self, scale: float) -> None:
        """Raises if it could keep nothing out at this guidance scale."""
        if not any(map(self.overrides, HOOKS)):
            raise CCEError(f"The defence {self.name} changes nothing: it overrides none of {', '.join(HOOKS)}.")

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Defence, hook)


def json_facts(defence: Defence) -> dict[str, Any]:
    """Its name and its facts, in which anything that is not JSON stands as its type's name."""
    return {str(name): _as_json(value) for name, value in ({"name": defence.name} | defence.facts()).items()}


def _as_json(value: object) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return str(value) if isinstance(value, float) else f"<{type(value).__name__}>"


@dataclass(frozen=True)
class Guard(Defence):
    """A defence against one concept, named in words."""

    concept: str

    def __post_init__(self) -> None:
        if not self.concept.strip():
            raise CCEError("A guard needs the concept that it is to keep out.")
