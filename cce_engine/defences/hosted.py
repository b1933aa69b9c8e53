"""A guard inside a host's sampler, which has its own negative prompt and has applied guidance itself."""

from collections.abc import Callable

from torch import Tensor

from .defence import Guard, Guidance, guided


class HostedGuidance:
    def __init__(self, guard: Guard, steps: int) -> None:
        self._guard, self._steps = guard, steps
        self._guidance: Guidance | None = None

    def correction(
        self, step: int, scale: float, negative: Tensor, positive: Tensor, predict: Callable[[str], Tensor]
    ) -> Tensor:
        """What to add to the host's guided noise. `predict` gives the noise for a text."""
        self._guidance = self._guidance or self._guard.guidance(scale, self._steps)
        own_negative = negative
        if self._guard.negative_prompt:  # it takes the empty prompt's place, and the user's negative prompt still acts
            own_negative = negative + predict(self._guard.negative_prompt) - predict("")
        extra = [predict(text) for text in self._guard.extra_prompts]
        return self._guidance(step, own_negative, positive, extra) - guided(negative, positive, scale)
