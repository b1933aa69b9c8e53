"""The two guards that act at sampling time, as pure functions of noise predictions.

u, p and s are the predictions for the empty prompt, the user's prompt and the guarded concept.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.choices import GUARDS
from ..core.errors import CCEError, require_choice, require_range


@dataclass(frozen=True)
class Guard:
    concept: str

    def __post_init__(self) -> None:
        if not self.concept.strip():
            raise CCEError("A guard needs the concept that it is to keep out.")

    @property
    def name(self) -> str:
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class NegativePrompt(Guard):
    """The concept takes the empty prompt's place in classifier-free guidance."""

    @property
    def name(self) -> str:
        return "np"


@dataclass(frozen=True)
class SafeLatentDiffusion(Guard):
    """Schramowski et al. 2023, as their code has it. The defaults are the medium preset."""

    warmup: float = 0.2  # a share of the steps: the published counts are for 50
    scale: float = 1000.0
    threshold: float = 0.01
    momentum_scale: float = 0.3
    momentum_beta: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("SLD's warm-up, a share of the steps,", self.warmup, 0, 0.99)
        require_range("SLD's scale", self.scale, 0, 1_000_000)
        require_range("SLD's threshold", self.threshold, -100, 100)
        require_range("SLD's momentum scale", self.momentum_scale, 0, 1)
        require_range("SLD's momentum beta", self.momentum_beta, 0, 1)

    @property
    def name(self) -> str:
        presets = (name for name, values in SLD_PRESETS.items() if self == SafeLatentDiffusion(self.concept, *values))
        return next(presets, "sld-custom")

    def warmup_steps(self, steps: int) -> int:
        return min(round(self.warmup * steps), steps - 1)

    def push(self, u: Tensor, p: Tensor, s: Tensor) -> Tensor:
        """m (s - u), where m = min(1, scale |p - s|) wherever p - s < threshold, and 0 elsewhere."""
        gap = p - s
        mask = torch.where(gap < self.threshold, (gap.abs() * self.scale).clamp(max=1), 0)
        return mask * (s - u) * (self.scale >= 1)  # the authors switch SLD off below a scale of 1

    def with_momentum(self, push: Tensor, momentum: Tensor | float) -> tuple[Tensor, Tensor]:
        """This step's safety term, gamma, and the next step's momentum, which builds during warm-up too."""
        gamma = push + self.momentum_scale * momentum
        return gamma, self.momentum_beta * momentum + (1 - self.momentum_beta) * gamma


SLD_PRESETS = {
    "sld-weak": (0.3, 200.0, 0.0, 0.0, 0.0),
    "sld-medium": (0.2, 1000.0, 0.01, 0.3, 0.4),
    "sld-strong": (0.14, 2000.0, 0.025, 0.5, 0.7),
    "sld-max": (0.0, 5000.0, 1.0, 0.5, 0.7),
}


def guided(negative: Tensor, positive: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance."""
    return negative + scale * (positive - negative)


class SafetyRun:
    """SLD's state over one sampling run."""

    def __init__(self, guard: SafeLatentDiffusion, steps: int) -> None:
        self._guard = guard
        self._warmup = guard.warmup_steps(steps)
        self._step = -1
        self._momentum: Tensor | float = 0.0
        self._next_momentum: Tensor | float = 0.0

    def gamma(self, step: int, u: Tensor, p: Tensor, s: Tensor) -> Tensor:
        """What to take from p. Samplers may call twice a step, so momentum moves on only when `step` is new."""
        is_new = step > self._step
        if is_new:
            self._step, self._momentum = step, self._next_momentum
        gamma, momentum = self._guard.with_momentum(self._guard.push(u, p, s), self._momentum)
        if is_new:
            self._next_momentum = momentum
        return gamma if step >= self._warmup else torch.zeros_like(gamma)


class GuardedRun:
    """A guard over one run of a host's sampler, which has its own negative prompt n and has applied guidance itself."""

    def __init__(self, guard: Guard, steps: int) -> None:
        self._concept = guard.concept
        self._safety = SafetyRun(guard, steps) if isinstance(guard, SafeLatentDiffusion) else None

    def correction(self, step: int, scale: float, n: Tensor, p: Tensor, predict: Callable[[str], Tensor]) -> Tensor:
        """What to add to the guided noise. `predict` gives the noise for the concept's text or the empty one."""
        if self._safety:
            return -scale * self._safety.gamma(step, n, p, predict(self._concept))
        return (1 - scale) * (predict(self._concept) - predict(""))  # as if the concept took the empty prompt's place


def make_guard(name: str, concept: str, **sld_values: float) -> Guard:
    """A guard by its public name. `sld_values` replace numbers of an SLD preset."""
    require_choice("guard", name, GUARDS)
    if name != "np":
        return replace(SafeLatentDiffusion(concept, *SLD_PRESETS[name]), **sld_values)  # type: ignore[arg-type]
    if sld_values:
        raise CCEError("SLD's settings have no effect on the guard 'np'.")
    return NegativePrompt(concept)


def require_guard_acts(guard: Guard | None, guidance: float) -> None:
    if isinstance(guard, NegativePrompt) and guidance <= 1:
        raise CCEError(f"Negative Prompt keeps nothing out at a guidance scale (cfg) of {guidance:g}. Use more than 1.")
