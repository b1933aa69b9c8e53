"""Gradient descent that notices when it is not learning. The inversion trainer and the erasers share it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backbones.backbone import Model
from ..core.errors import TrainingError
from .devices import Splitter, room_on

CHECK_EVERY = 20  # updates between looks at the loss; each look waits for the device
FP16_LOSS_SCALE = 1024.0
WORKING_ROOM = 1.3  # memory in use at the peak, over the activations that are kept

# (first row, end row) -> the mean loss over those rows of the batch
Loss = Callable[[int, int], Tensor]


class Descent:
    """AdamW over fp32 parameters. A batch that does not fit in memory is split, which leaves the update the same."""

    def __init__(self, model: Model, parameters: Iterable[Tensor], normalised: bool = False, **adam: Any) -> None:
        """With `normalised`, every gradient is scaled to one length, so that no rare batch outweighs the others."""
        self._is_normalised = normalised
        self.parameters = list(parameters)
        self.optimiser = torch.optim.AdamW(self.parameters, **adam, fused=_can_fuse(self.parameters))
        self.steps = 0
        self.loss: float | None = None  # the mean between the last two looks
        self.curve: list[tuple[int, float]] = []  # (updates, loss) at each look
        self._splitter = Splitter(_rows_that_fit(model), partial(_recompute_activations, model))
        self._scale = torch.tensor(FP16_LOSS_SCALE if model.dtype == torch.float16 else 1.0, device=model.device)
        self._tally = torch.zeros(3, device=model.device)  # finite updates, their summed loss, their summed gradient
        self._unchecked = 0
        self._has_learned = False

    def step(self, loss: Loss, rows: int, rate: float) -> None:
        value = self._splitter.run(partial(self._backward, loss, rows), rows)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        size = torch.stack([gradient.norm() for gradient in gradients]).sum()
        is_finite = value.isfinite() & size.isfinite()
        divisor = size.clamp(min=1e-30) if self._is_normalised else self._scale
        for gradient in gradients:
            gradient.div_(divisor).masked_fill_(~is_finite, 0)
        self._scale = torch.where(is_finite, self._scale, (self._scale / 4).clamp(min=1))
        self._tally += torch.where(is_finite, torch.stack([torch.ones_like(size), value, size]), 0)
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.step()
        self.steps += 1
        self._unchecked += 1
        if self._unchecked == CHECK_EVERY:
            self.check()

    def _backward(self, loss: Loss, rows: int, at_once: int) -> Tensor:
        self.optimiser.zero_grad()
        total = torch.zeros_like(self._scale)
        for start in range(0, rows, at_once):
            end = min(start + at_once, rows)
            value = loss(start, end) * ((end - start) / rows)
            if value.requires_grad:
                (value * self._scale).backward()
            total += value.detach()
        if all(parameter.grad is None for parameter in self.parameters):
            raise TrainingError(
                "No gradient reaches what is being trained, so nothing can be learned. Nothing was saved."
            )
        return total

    def check(self) -> None:
        """Raises unless the updates since the last look were real. Call it before using the result."""
        finite, loss, gradient = self._tally.tolist()
        updates, self._unchecked = self._unchecked, 0
        self._tally.zero_()
        if updates < CHECK_EVERY // 2 and self._has_learned:
            self.loss = loss / finite if finite else self.loss
            return  # too few to call a fault lasting
        if finite <= updates / 2:
            raise TrainingError(
                f"The loss or its gradient was not finite in {updates - finite:.0f} of the last {updates} updates. "
                "Try fp32 or a lower learning rate. Nothing was saved."
            )
        if gradient == 0:
            raise TrainingError(
                f"The gradient was exactly zero for {updates} updates, so nothing is being learned: the model ignores "
                "its prompt, or its attention passes no gradient. Nothing was saved."
            )
        self.loss, self._has_learned = loss / finite, True
        self.curve.append((self.steps, loss / finite))


def _can_fuse(parameters: list[Tensor]) -> bool:
    """One pass over the weights in place of ten, which matters when a whole UNet is trained."""
    return parameters[0].is_cuda or (parameters[0].is_cpu and torch.__version__ >= "2.4")


def _rows_that_fit(model: Model) -> int:
    """Chosen ahead, because Windows' CUDA driver spills into main memory where others report that they ran out."""
    needed = model.checkpoint.architecture.kept_values(model.latent_shape[1]) * model.dtype.itemsize
    rows = int(room_on(model.device) / (WORKING_ROOM * needed))
    if rows == 0:
        _recompute_activations(model)
    return max(1, min(rows, model.rows_per_pass))


def _recompute_activations(model: Model) -> None:
    model.unet.recomputes = True


def stratified(count: int, generator: torch.Generator) -> Tensor:
    """Uniform draws from [0, 1), one from each of `count` equal parts, in random order."""
    return (torch.randperm(count, generator=generator) + torch.rand(count, generator=generator)) / count


def pick(choices: Sequence[Any] | Tensor, count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(len(choices), (count,), generator=generator)
