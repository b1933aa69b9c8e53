"""What SPM and Receler share: small layers that add to the outputs of the UNet's own, as forward hooks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..runtime.devices import send
from ..weights.adapters import Adapter
from .defence import Defence


@dataclass(frozen=True)
class AddedLayers(Defence):
    adapter: Adapter

    @property
    def name(self) -> str:
        return self.adapter.method

    def addition(self, weights: Mapping[str, Tensor], x: Tensor, output: Tensor) -> Tensor:
        """To a layer's output for the input `x`."""
        raise NotImplementedError

    def hooks(self, device: torch.device) -> dict[str, Callable[..., Tensor]]:
        """By diffusers' name for the layer."""
        return {
            layer: partial(_add, self, {name: send(tensor, device) for name, tensor in weights.items()})
            for layer, weights in self.adapter.layers.items()
        }

    def adapt(self, backbone: Backbone) -> Backbone:
        adapted = backbone.with_own_modules()
        for layer, hook in self.hooks(backbone.device).items():
            adapted.denoiser.get_submodule(layer).register_forward_hook(hook)
        return adapted


def _add(
    defence: AddedLayers, weights: Mapping[str, Tensor], layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    weights = {name: tensor.to(output.dtype) for name, tensor in weights.items()}
    return output + defence.adapter.scale * defence.addition(weights, inputs[0], output)
