"""The original (CompVis, "LDM") names of the weights, which single-file checkpoints and the hosts use."""

import re
from collections.abc import Mapping

from ..files.tensors import LazyTensor, Weights
from .architecture import LDM_TEXTS, LDM_UNET, LDM_VAE, Architecture
from .stored_text import in_one_spelling

LDM_EMA = "model_ema."
COMPILED = "_orig_mod."  # what torch.compile puts before a network's keys
TRAINING_STATE = re.compile(r"optim|(lr_)?scheduler|scaler|(global_)?step$|epoch$|loss$")
UNET_ENDS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
VAE_LAYERS = {
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
    "down_blocks": "down",
    "resnets": "block",
    "downsamplers.0": "downsample",
    "upsamplers.0": "upsample",
}


def ldm_names(architecture: Architecture) -> dict[str, str]:
    """The LDM name of each of the engine's weights."""
    return {name: _ldm_name(name, architecture) for name in architecture.shapes}


def ema_name(ldm_name: str) -> str:
    """Lightning's EMA keeps its copies as buffers, whose names can hold no dots."""
    return LDM_EMA + ldm_name.removeprefix("model.").replace(".", "")


def _ldm_name(name: str, architecture: Architecture) -> str:
    network, key = name.split(".", 1)
    if network == "unet":
        layer, parameter = key.rsplit(".", 1)
        return f"{LDM_UNET}{_unet_layer(layer, architecture)}.{parameter}"
    if network in LDM_TEXTS:
        return LDM_TEXTS[network] + key
    last = len(architecture.vae["block_out_channels"]) - 1
    key = re.sub(r"up_blocks\.(\d+)", lambda found: f"up.{last - int(found[1])}", key)
    for ours, theirs in VAE_LAYERS.items():
        key = key.replace(ours, theirs)
    return LDM_VAE + key


def _unet_layer(layer: str, architecture: Architecture) -> str:
    found = re.fullmatch(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?(\w+)\.(\d+)\.(.+)", layer)
    if not found:
        return UNET_ENDS.get(layer, layer)
    side, part, rest = found.group(1, 3, 5)
    level, index = int(found[2] or 0), int(found[4])
    stride = architecture.unet.get("layers_per_block", 2) + 1
    slot = int(part == "attentions")
    if part == "resnets":
        rest = UNET_RESNET[rest]
    if side == "mid":
        return f"middle_block.{2 * index + slot}.{rest}"
    if part == "downsamplers":
        return f"input_blocks.{stride * (level + 1)}.0.op"
    if part == "upsamplers":
        attends = architecture.unet["up_block_types"][level].startswith("CrossAttn")
        return f"output_blocks.{stride * (level + 1) - 1}.{1 + attends}.conv"
    if side == "down":
        return f"input_blocks.{stride * level + index + 1}.{slot}.{rest}"
    return f"output_blocks.{stride * level + index}.{slot}.{rest}"


def as_linear(tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """LDM's autoencoder attends with 1x1 convolutions where diffusers' uses linear layers."""
    return tensor.reshaped(shape) if tensor.shape == (*shape, 1, 1) else tensor


def to_ldm(weights: Mapping[str, LazyTensor], architecture: Architecture) -> Weights:
    names = ldm_names(architecture)
    return {
        names[name]: tensor.reshaped((*tensor.shape, 1, 1))
        if name.startswith("vae.") and len(tensor.shape) == 2
        else tensor
        for name, tensor in weights.items()
    }


def ldm_tensors(tensors: Weights) -> Weights:
    """A checkpoint's weights without the training state around them, the text encoders' under one spelling."""
    tensors = {name.replace(COMPILED, ""): tensor for name, tensor in tensors.items()}
    for wrapper in ("state_dict.", "model_state_dict."):
        if any(name.startswith(wrapper) for name in tensors):
            kept = (name for name in tensors if name.startswith(wrapper) or name == "embed")
            tensors = {name.removeprefix(wrapper): tensors[name] for name in kept}
    if not any(name.startswith(LDM_UNET) for name in tensors):  # otherwise "model." is part of the names themselves
        kept = (name for name in tensors if not TRAINING_STATE.match(name))
        tensors = {name.removeprefix("model."): tensors[name] for name in kept}
    return in_one_spelling({name.removeprefix("module."): tensor for name, tensor in tensors.items()})
