"""Fine-tuning some of a UNet's weights, beside the frozen model that they came from."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .backbone import Backbone


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)


class Student:
    """A copy of a backbone that shares every weight with it but the trained ones, which it holds in fp32."""

    def __init__(self, teacher: Backbone, is_trained: Callable[[str], bool] | None) -> None:
        self.backbone = teacher.with_own_modules()
        self.weights: dict[str, nn.Parameter] = {}
        denoiser = self.backbone.denoiser
        for name in list(filter(is_trained, dict(denoiser.named_parameters()))):
            path, key = name.rsplit(".", 1)
            own = denoiser.get_parameter(name)
            stored = own if "unet" in teacher.checkpoint.live else teacher.checkpoint.weights[f"unet.{name}"].read()
            weight = torch.empty_like(own, dtype=torch.float32, device=teacher.device)
            self.weights[name] = nn.Parameter(weight.copy_(stored))
            setattr(denoiser.get_submodule(path), key, self.weights[name])
            if teacher.dtype != torch.float32:
                parametrize.register_parametrization(
                    denoiser.get_submodule(path), key, _Cast(teacher.dtype), unsafe=True
                )


def is_any(name: str) -> bool:
    return True


def is_text_projection(name: str) -> bool:
    """Through these alone the text's states enter: a UNet's keys and values, or a transformer's first layer."""
    return ".attn2.to_k." in name or ".attn2.to_v." in name or name.endswith("context_embedder.weight")


def is_pooled_projection(name: str) -> bool:
    """Through this alone the pooled text enters a transformer."""
    return name.endswith("text_embedder.linear_1.weight")


def is_cross_attention(name: str) -> bool:
    """In a transformer, the linear layers of the attention that text and picture share."""
    return bool(re.search(r"\.attn2\.|\.attn\.(to|add)_", name))


def is_unconditional(name: str) -> bool:
    """ESD's rule of 2023: all but cross-attention, the time embedding and the output layers."""
    left_alone = ("time_embedding.", "add_embedding.", "conv_norm_out.", "conv_out.")
    return not is_cross_attention(name) and not name.startswith(left_alone)
