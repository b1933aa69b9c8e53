"""Fine-tuning some of a UNet's weights, beside the frozen model that they came from."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..backbones.backbone import Model
from ..core.progress import Update
from ..runtime.optimizer import Descent, Loss
from .job import Job


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)


class Student:
    """A copy of a model that shares every weight with it but the trained ones, which it holds in fp32."""

    def __init__(self, teacher: Model, is_trained: Callable[[str], bool]) -> None:
        unet = copy.deepcopy(teacher.unet, {id(weight): weight for weight in teacher.unet.parameters()})
        self.model = replace(teacher, unet=unet)
        self.weights: dict[str, nn.Parameter] = {}
        for name in [name for name, _ in unet.named_parameters() if is_trained(name)]:
            path, key = name.rsplit(".", 1)
            stored = teacher.checkpoint.weights[f"unet.{name}"].read()
            self.weights[name] = nn.Parameter(
                torch.empty_like(unet.get_parameter(name), dtype=torch.float32).copy_(stored)
            )
            setattr(unet.get_submodule(path), key, self.weights[name])
            if teacher.dtype != torch.float32:
                parametrize.register_parametrization(unet.get_submodule(path), key, _Cast(teacher.dtype), unsafe=True)

    def train(self, next_loss: Callable[[], Loss], job: Job, weight_decay: float) -> dict[str, Tensor]:
        """Returns the weights that a gradient reached."""
        descent, tuning = Descent(self.model, self.weights.values(), weight_decay=weight_decay), job.tuning
        with torch.enable_grad():
            for step in range(tuning.steps):
                descent.step(next_loss(), tuning.batch_size, tuning.learning_rate)
                job.progress(Update("Erasing", step + 1, tuning.steps, descent.loss))
        descent.check()
        return {name: weight.detach().cpu() for name, weight in self.weights.items() if weight.grad is not None}


def is_any(name: str) -> bool:
    return True


def is_text_projection(name: str) -> bool:
    """The keys and values of cross-attention, through which alone text enters the UNet."""
    return ".attn2.to_k." in name or ".attn2.to_v." in name


def is_cross_attention(name: str) -> bool:
    return ".attn2." in name


def is_unconditional(name: str) -> bool:
    """ESD's rule of 2023: all but cross-attention, the time embedding and the output layers."""
    left_alone = ("time_embedding.", "add_embedding.", "conv_norm_out.", "conv_out.")
    return not is_cross_attention(name) and not name.startswith(left_alone)
