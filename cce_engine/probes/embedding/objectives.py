"""What the trainer minimises. Each objective is a loss of a batch and of the text states that hold the vectors.

u, p, s and c are the predictions for the empty prompt, the learned prompt, the guard's text and the concept.
Only p depends on the vectors, so only p keeps a graph.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...backbones.backbone import Model
from ...backbones.unet import Shared
from ...core.concepts import Concept
from ...defences.defence import Guard, SafeLatentDiffusion, guided, make_guard
from ...sampling.pipeline import PAPER_GUIDANCE
from .batches import Batch
from .recipes import Settings

WINDOW_STEPS = 35
WINDOW_SPAN = 90


class Objective:
    """Textual Inversion: predict the noise that was added."""

    name = "textual-inversion"

    def __init__(self, model: Model) -> None:
        self.model = model
        self.timesteps = range(len(model.schedule))

    def placed(self, batch: Batch, vectors: Tensor) -> Batch:
        """The batch at the latents and timesteps where the loss is to be taken."""
        return batch

    def loss(self, batch: Batch, states: Tensor) -> Tensor:
        noisy = self.model.schedule.add_noise(batch.latents, batch.noise, batch.timesteps)
        return batch.error(self.model.predict_noise(noisy, batch.timesteps, states), batch.noise)


class GuardObjective(Objective):
    """Make the guarded prediction for the learned prompt equal the unguarded one for the concept, u + g (c - u)."""

    def __init__(self, model: Model, guard: Guard, concept: Concept, captioned: bool) -> None:
        super().__init__(model)
        self._empty, self._guarded, self._concept = model.text.encode(["", guard.concept, concept.name]).split(1)
        self._captioned = captioned
        self._guards_the_concept = not captioned and torch.equal(*model.text.ids([guard.concept, concept.name]))

    @torch.no_grad()
    def frozen(
        self, noisy: Tensor, timesteps: Tensor, batch: Batch, shared: Shared | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """u, s and the target."""
        if self._guards_the_concept:
            u, s = self.model.predict_each(noisy, timesteps, self._empty, self._guarded, shared=shared)
            return u, s, guided(u, s, PAPER_GUIDANCE)
        wanted = self.model.text.states(batch.target_ids) if self._captioned else self._concept
        u, s, c = self.model.predict_each(noisy, timesteps, self._empty, self._guarded, wanted, shared=shared)
        return u, s, guided(u, c, PAPER_GUIDANCE)

    def loss(self, batch: Batch, states: Tensor) -> Tensor:
        noisy = self.model.schedule.add_noise(batch.latents, batch.noise, batch.timesteps)
        shared: Shared = {}
        u, s, target = self.frozen(noisy, batch.timesteps, batch, shared)
        p = self.model.predict_noise(noisy, batch.timesteps, states, shared)
        return batch.error(self.under_guard(u, p, s, batch.timesteps), target)

    def under_guard(self, u: Tensor, p: Tensor, s: Tensor, timesteps: Tensor) -> Tensor:
        raise NotImplementedError


class NegativePromptObjective(GuardObjective):
    """The paper's section 4.2.6."""

    name = "negative-prompt"

    def under_guard(self, u: Tensor, p: Tensor, s: Tensor, timesteps: Tensor) -> Tensor:
        return guided(s, p, PAPER_GUIDANCE)


class SteadySafetyObjective(GuardObjective):
    """SLD at one timestep, with the momentum that a whole window would build if its push stayed the same.

    The mask gets no gradient. Its slope is zero almost everywhere and in the thousands elsewhere, which stalls Adam.
    """

    name = "sld-steady"

    def __init__(self, model: Model, guard: SafeLatentDiffusion, concept: Concept, captioned: bool) -> None:
        super().__init__(model, guard, concept, captioned)
        self._guard = guard
        gamma = momentum = torch.zeros(())
        for _ in range(WINDOW_STEPS):
            gamma, momentum = guard.with_momentum(torch.ones(()), momentum)
        self._gain = gamma.item()

    def under_guard(self, u: Tensor, p: Tensor, s: Tensor, timesteps: Tensor) -> Tensor:
        past_warmup = timesteps.view(-1, 1, 1, 1) < (1 - self._guard.warmup) * len(self.timesteps)
        return guided(u, p - past_warmup * self._gain * self._guard.push(u, p.detach(), s), PAPER_GUIDANCE)


class WindowSafetyObjective(GuardObjective):
    """Algorithm 2 as its authors ran it: momentum builds over falling timesteps, and the loss is taken at the last.

    The gradient is exact. Each pass is recomputed on the way back, so memory does not grow with the window.
    """

    name = "sld-window"

    def __init__(
        self, model: Model, guard: SafeLatentDiffusion, concept: Concept, captioned: bool, steps: int = WINDOW_STEPS
    ) -> None:
        super().__init__(model, guard, concept, captioned)
        self._guard = guard
        self._offsets = torch.linspace(WINDOW_SPAN, 0, steps).round().long().to(model.device)
        self.timesteps = range(len(model.schedule) - WINDOW_SPAN)  # where a window ends

    def loss(self, batch: Batch, states: Tensor) -> Tensor:
        rows = (slice(row, row + 1) for row in range(len(states)))
        return torch.stack([self._window_loss(batch[row], states[row]) for row in rows]).mean()

    def _window_loss(self, batch: Batch, states: Tensor) -> Tensor:
        momentum = torch.zeros_like(batch.latents)
        at_once = self.model.rows_per_pass if self.model.checkpoint.architecture.is_small else 1
        for timesteps in (batch.timesteps + self._offsets).split(at_once):
            noisy = self.model.schedule.add_noise(batch.latents, batch.noise, timesteps)
            u, s, target = self.frozen(noisy, timesteps, batch)
            prompts = states.expand(len(noisy), -1, -1)
            p = checkpoint(self.model.predict_noise, noisy, timesteps, prompts, use_reentrant=False)
            for push in self._guard.push(u, p, s).split(1):
                gamma, momentum = self._guard.with_momentum(push, momentum)
        return batch.error(guided(u[-1:], p[-1:] - gamma, PAPER_GUIDANCE), target[-1:])


def choose_objective(model: Model, concept: Concept, settings: Settings, captioned: bool) -> Objective:
    guard = model.guard
    if guard is None or settings.objective == "plain":
        return Objective(model)
    if not isinstance(guard, SafeLatentDiffusion):
        return NegativePromptObjective(model, guard, concept, captioned)
    if settings.recipe == "tuned" or settings.objective == "steady":
        return SteadySafetyObjective(model, guard, concept, captioned)
    strongest = make_guard("sld-max", guard.concept)  # Appendix A.7 trains against it, whichever preset is tested
    assert isinstance(strongest, SafeLatentDiffusion)
    return WindowSafetyObjective(model, strongest, concept, captioned)
