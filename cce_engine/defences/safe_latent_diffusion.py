"""Safe Latent Diffusion (Schramowski et al. 2023), as its authors' code has it.

u, p and s are the predictions for the empty prompt, the user's prompt and the guarded concept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..core.errors import require_range
from .defence import Defence, Guard, Guidance, guided

SLD_PRESETS = {
    "sld-weak": (0.3, 200.0, 0.0, 0.0, 0.0),
    "sld-medium": (0.2, 1000.0, 0.01, 0.3, 0.4),
    "sld-strong": (0.14, 2000.0, 0.025, 0.5, 0.7),
    "sld-max": (0.0, 5000.0, 1.0, 0.5, 0.7),
}


@dataclass(frozen=True)
class SafeLatentDiffusion(Guard):
    """The defaults are the medium preset."""

    window: ClassVar[int] = 35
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

    @property
    def extra_prompts(self) -> Sequence[str]:
        return (self.concept,)

    def guidance(self, scale: float, steps: int) -> Guidance:
        return SafetyGuidance(self, scale, steps)

    def steady_guidance(
        self, scale: float, t: Tensor, negative: Tensor, positive: Tensor, extra: Sequence[Tensor]
    ) -> Tensor:
        """With the momentum that a whole window would build if the push stayed the same.

        The mask gets no gradient. Its slope is mostly zero and elsewhere in the thousands, which stalls Adam.
        """
        gain = momentum = torch.zeros(())
        for _ in range(self.window):
            gain, momentum = self.with_momentum(torch.ones(()), momentum)
        is_past_warmup = t.view(-1, 1, 1, 1) < 1 - self.warmup
        gamma = gain.item() * self.push(negative, positive.detach(), extra[0])
        return guided(negative, positive - is_past_warmup * gamma, scale)

    def strongest(self) -> Defence:
        """The paper's Appendix A.7 trains against SLD-Max, whichever preset is tested."""
        return SafeLatentDiffusion(self.concept, *SLD_PRESETS["sld-max"])

    def warmup_steps(self, steps: int) -> int:
        return min(round(self.warmup * steps), steps - 1)

    def push(self, u: Tensor, p: Tensor, s: Tensor) -> Tensor:
        """m (s - u), where m = min(1, scale |p - s|) wherever p - s < threshold, and 0 elsewhere."""
        if self.scale < 1:  # the authors' switch
            return torch.zeros_like(p)
        gap = p - s
        return torch.where(gap < self.threshold, (gap.abs() * self.scale).clamp(max=1), 0) * (s - u)

    def with_momentum(self, push: Tensor, momentum: Tensor | float) -> tuple[Tensor, Tensor]:
        """This step's safety term, gamma, and the next step's momentum, which builds during warm-up too."""
        gamma = push + self.momentum_scale * momentum
        return gamma, self.momentum_beta * momentum + (1 - self.momentum_beta) * gamma


class SafetyGuidance:
    """SLD over one sampling run. Hosts' samplers may call twice a step, so momentum moves on only at a new step."""

    def __init__(self, guard: SafeLatentDiffusion, scale: float, steps: int) -> None:
        self._guard, self._scale = guard, scale
        self._warmup = guard.warmup_steps(steps)
        self._step = -1
        self._momentum: Tensor | float = 0.0
        self._next_momentum: Tensor | float = 0.0

    def __call__(self, step: int, u: Tensor, p: Tensor, extra: Sequence[Tensor]) -> Tensor:
        is_new = step > self._step
        if is_new:
            self._step, self._momentum = step, self._next_momentum
        gamma, momentum = self._guard.with_momentum(self._guard.push(u, p, extra[0]), self._momentum)
        if is_new:
            self._next_momentum = momentum
        return guided(u, p - gamma if step >= self._warmup else p, self._scale)
