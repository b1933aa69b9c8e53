"""The weights on a wire, as lazy tensors that share the host's memory."""

from functools import partial
from typing import Any

import comfy.lora
import comfy.model_patcher
import torch
from torch import Tensor, nn

from ...cce_engine.core.errors import CCEError
from ...cce_engine.files.tensors import LazyTensor, Weights
from ...cce_engine.weights.architecture import LDM_VAE

HOST_UNET = "diffusion_model."
HOST_TEXT = "transformer.text_model."
SCALES = ("weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", "comfy_quant")  # parts of a weight


def host_weights(patcher: Any, host_prefix: str, own_prefix: str, patched: bool) -> Weights:
    """Clones of a wire share one module, whose state shows whichever patches were loaded last; this does not."""
    keys = [key for key in patcher.model_state_dict(host_prefix) if not key.endswith(SCALES)]
    patches = {key: list(patcher.patches[key]) for key in keys if patched and key in patcher.patches}

    def stored(key: str) -> tuple[Tensor, float]:
        """Looked up each time, since the host may have moved it off the card meanwhile."""
        return _values_and_scale(key, _unpatched(patcher, key))

    def read(key: str) -> Tensor:
        values, scale = stored(key)
        weight = values.to("cpu", torch.float32, copy=key in patches)
        weight = weight if scale == 1 else weight * scale
        originals = {key: [(values, lambda original, **_: original * scale)]}
        return comfy.lora.calculate_weight(patches.get(key, []), weight, key, original_weights=originals)

    def lazy(key: str) -> LazyTensor:
        as_stored = None if key in patches else partial(stored, key)
        return LazyTensor(tuple(stored(key)[0].shape), partial(read, key), as_stored)

    return {own_prefix + key.removeprefix(host_prefix): lazy(key) for key in keys}


def _unpatched(patcher: Any, key: str) -> Any:
    """As in the host's get_key_patches, which fails on a model with scaled weights."""
    if key in patcher.hook_backup:
        return patcher.hook_backup[key][0]
    if key in patcher.backup:
        return patcher.backup[key].weight
    return comfy.model_patcher.get_key_weight(patcher.model, key)[0]


def _values_and_scale(key: str, weight: Any) -> tuple[Tensor, float]:
    if type(weight) in (Tensor, nn.Parameter) and (weight.is_floating_point() or weight.itemsize > 1):
        return weight.detach(), 1
    layout = getattr(weight, "layout_cls", type(weight))
    if not layout.__name__.startswith("TensorCoreFP8"):
        form = "GGUF" if layout.__name__.startswith("GGML") else f"{layout.__name__} ({weight.dtype})"
        raise CCEError(f"The wired {key} is stored as {form}, which CCE cannot train through. Use 16 bits or fp8.")
    values, scale = layout.get_plain_tensors(weight)
    return values.detach(), scale.item()


def vae_weights(vae: Any, channels: int, family: str) -> Weights:
    tensors = vae.get_sd()
    if "decoder.conv_in.weight" not in tensors or (vae.latent_channels, vae.latent_dim) != (channels, 2):
        raise CCEError(f"The wired VAE is not {family}'s own kind (TAESD, say, or another family's).")
    return {LDM_VAE + key: LazyTensor.of(tensor) for key, tensor in tensors.items()}


def clip_settings(encoder: Any) -> dict[str, Any]:
    """What a CLIP's weights cannot tell."""
    layer = encoder.transformer.text_model.encoder.layers[0]
    activation = "gelu" if layer.mlp.activation is nn.functional.gelu else "quick_gelu"
    return {"num_attention_heads": layer.self_attn.heads, "hidden_act": activation}
