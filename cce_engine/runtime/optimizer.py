"""AdamW that notices when it is not learning. The inversion trainer and the erasers share it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.errors import TrainingError
from .batching import MicroBatcher

CHECK_EVERY = 20  # updates between checks of the loss; each check waits for the device
FP16_LOSS_SCALE = 1024.0
SCALE_GROWTH = 2 ** (1 / 25)  # for each finite update, so that an overflow's cut is undone in 50

# (a slice of the batch) -> the mean loss over it
Loss = Callable[[slice], Tensor]


def has_fused_adam(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and torch.__version__ >= "2.4")


class Optimizer:
    """Over fp32 parameters. A batch that does not fit in memory is split, which leaves the update the same."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        batcher: MicroBatcher,
        dtype: torch.dtype,
        normalise: bool = False,
        **adam: Any,
    ) -> None:
        """With `normalise`, every gradient is scaled to one length, so that no rare batch outweighs the others."""
        self.parameters = list(parameters)
        device = self.parameters[0].device
        self._is_fused = has_fused_adam(device)
        self.adam = torch.optim.AdamW(self.parameters, **adam, fused=self._is_fused)
        self.steps = 0
        self.loss: float | None = None  # the mean between the last two checks
        self.curve: list[tuple[int, float]] = []  # (updates, loss) at each check
        self._full_scale = FP16_LOSS_SCALE if dtype == torch.float16 else 1.0
        self.loss_scale = torch.full((), self._full_scale, device=device)
        self._batcher, self._normalise = batcher, normalise
        self._tally = torch.zeros(3, device=device)  # finite updates, their summed loss, their summed gradient norm
        self._unchecked = 0

    def step(self, loss: Loss, batch_size: int, learning_rate: float) -> None:
        with torch.enable_grad():
            value = self._batcher.run(partial(self._backward, loss, batch_size), batch_size)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = torch.stack([gradient.norm() for gradient in gradients]).sum()
        is_finite = value.isfinite() & norm.isfinite()
        divisor = norm.clamp(min=1e-30) if self._normalise else self.loss_scale
        for gradient in gradients:
            gradient.div_(divisor)
        self.adam.param_groups[0]["lr"] = learning_rate
        self._step_if(is_finite)
        self.loss_scale = (self.loss_scale * torch.where(is_finite, SCALE_GROWTH, 0.25)).clamp(1, self._full_scale)
        self._tally += torch.where(is_finite, torch.stack([torch.ones_like(norm), value, norm]), 0)
        self.steps += 1
        self._unchecked += 1
        if self._unchecked == CHECK_EVERY:
            self.check()

    def _step_if(self, is_finite: Tensor) -> None:
        """Fused AdamW skips an overflowed update on the device, as it does for torch's GradScaler, without a wait."""
        if self._is_fused:
            self.adam.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            self.adam.step()
            return
        for parameter in self.parameters:
            if parameter.grad is not None:
                self._update(parameter.detach(), parameter.grad, self.adam.state[parameter], is_finite)

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], is_finite: Tensor) -> None:
        """AdamW with every change multiplied by 0 or 1. torch's unfused one can be skipped only by the host."""
        group, taken, gradient = self.adam.param_groups[0], is_finite.float(), gradient.where(is_finite, 0)
        if not state:
            state.update(step=0 * taken, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        steps, (first, second) = state["step"].add_(taken).clamp(min=1), group["betas"]
        mean = state["exp_avg"].lerp_(gradient, taken * (1 - first)) / (1 - first**steps)
        square = state["exp_avg_sq"].lerp_(gradient.square(), taken * (1 - second)) / (1 - second**steps)
        weight -= taken * group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight)

    def _backward(self, loss: Loss, batch_size: int, micro_batch_size: int) -> Tensor:
        self.adam.zero_grad()
        total = torch.zeros_like(self.loss_scale)
        for start in range(0, batch_size, micro_batch_size):
            end = min(start + micro_batch_size, batch_size)
            value = loss(slice(start, end)) * ((end - start) / batch_size)
            if value.requires_grad:
                (value * self.loss_scale).backward(inputs=self.parameters)  # not into what a user's hook holds
            total += value.detach()
        if all(parameter.grad is None for parameter in self.parameters):
            raise TrainingError("No gradient reaches what is being trained, so nothing can be learned.")
        return total

    def check(self) -> None:
        """Raises unless the updates since the last check were real. Call it before using the result."""
        finite, loss, gradient = self._tally.tolist()
        updates, self._unchecked = self._unchecked, 0
        self._tally.zero_()
        if updates < CHECK_EVERY // 2 and self.curve:
            self.loss = loss / finite if finite else self.loss
            return  # too few to call a fault lasting
        if finite <= updates / 2:
            raise TrainingError(
                f"The loss or its gradient was not finite in {updates - finite:.0f} of the last {updates} updates. "
                "Try fp32 or a lower learning rate."
            )
        if gradient == 0:
            raise TrainingError(
                f"The gradient was exactly zero for {updates} updates, so nothing is being learned: the model ignores "
                "its prompt, or its attention passes no gradient."
            )
        self.loss = loss / finite
        self.curve.append((self.steps, loss / finite))
