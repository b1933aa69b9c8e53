"""What a defence knows of the denoiser's current pass, also inside its modules."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..core.errors import CCEError

if TYPE_CHECKING:
    from ..backbones.conditioning import Conditioning

_thread = threading.local()


@dataclass(frozen=True)
class Pass:
    """Each tensor has one row for each latent of the pass, however a batch was split or joined."""

    prompt: Conditioning  # the user's, before any `condition`; also in the rows of the negative prompt
    t: Tensor
    step: Tensor  # in training, the sampler's step that is nearest to t
    steps: int
    is_prompt: Tensor  # False in the rows of the negative prompt and the extra ones

    def __getitem__(self, rows: slice) -> Pass:
        return Pass(self.prompt[rows], self.t[rows], self.step[rows], self.steps, self.is_prompt[rows])

    def __enter__(self) -> None:
        _thread.earlier = [*getattr(_thread, "earlier", ()), getattr(_thread, "current", None)]
        self._resume()

    def __exit__(self, *error: object) -> None:
        _thread.current = _thread.earlier.pop()

    def _resume(self) -> None:
        _thread.current = weakref.ref(self)  # a strong one would keep the last graph, and with it the model, alive

    def run(self, denoise: Callable[[], Tensor]) -> Tensor:
        """Gradient checkpointing runs the modules again on the way back, so the pass is current then too."""
        with self:
            noise = denoise()
        if noise.requires_grad:
            noise.register_hook(lambda gradient: self._resume())
        return noise


def current_pass() -> Pass:
    reference = getattr(_thread, "current", None)
    if not (found := reference and reference()):
        raise CCEError("A defence has a current pass only in `condition`, in its guidance and inside the denoiser.")
    return found
