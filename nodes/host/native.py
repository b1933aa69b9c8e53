"""A checkpoint as ComfyUI's own MODEL and VAE.

The stock loader knows only full-size architectures and passes over keys that do not match, so this one builds the
host's networks from the checkpoint's own sizes and loads them strictly.
"""

import math
from typing import Any

import comfy.model_base
import comfy.model_management as memory
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch
from torch import Tensor

from ...cce_engine.core.errors import CCEError, some_of
from ...cce_engine.files.tensors import Weights
from ...cce_engine.runtime.precision import survives_rounding
from ...cce_engine.weights.architecture import LDM_UNET, LDM_VAE
from ...cce_engine.weights.checkpoint import Checkpoint, unet_edits
from ...cce_engine.weights.families import FLUX, SD1, SD2, SDXL
from ...cce_engine.weights.ldm import to_ldm
from ...cce_engine.weights.stored_text import under

SOURCE = "cce_source"  # the attachment that keeps a model's name and latent size on the wire
HOST_FAMILIES = {comfy.supported_models.SD15: SD1, comfy.supported_models.SD20: SD2, comfy.supported_models.SDXL: SDXL}
HOST_FAMILIES |= {comfy.supported_models.Flux: FLUX, comfy.supported_models.FluxSchnell: FLUX}


def require_native(checkpoint: Checkpoint) -> None:
    if checkpoint.architecture.family == FLUX:
        raise CCEError(f"{checkpoint.name} is {FLUX.name}. Load it with ComfyUI's own loaders, and use Apply Erasure.")


def _under(checkpoint: Checkpoint, prefix: str) -> Weights:
    return under(to_ldm(checkpoint.weights, checkpoint.architecture), prefix)


def fill(network: Any, weights: Weights, dtype: torch.dtype) -> None:
    """Assigned, not copied in: under dynamic VRAM the host's layers start without any storage."""
    tensors = {name: tensor.read().to(dtype, copy=True) for name, tensor in weights.items()}
    missing, unexpected = network.load_state_dict(tensors, strict=False, assign=True)
    if missing or unexpected:
        raise CCEError(f"ComfyUI's network does not match this model's weights: {some_of([*missing, *unexpected])}.")


def _require_groups_of_32(checkpoint: Checkpoint, network: str) -> dict[str, Any]:
    config = checkpoint.architecture.skeleton(network).config
    if config["norm_num_groups"] != 32:  # the host would load it without complaint, and compute something else
        raise CCEError(f"{checkpoint.name}'s {network} has {config['norm_num_groups']} norm groups; ComfyUI needs 32.")
    return config


def _unet_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = _require_groups_of_32(checkpoint, "unet")
    widths, layers = config["block_out_channels"], config["layers_per_block"]
    depths, deepest = checkpoint.architecture.depths, config["transformer_layers_per_block"]
    added = config["projection_class_embeddings_input_dim"]
    return {
        "image_size": config["sample_size"],
        "in_channels": config["in_channels"],
        "out_channels": config["out_channels"],
        "model_channels": widths[0],
        "channel_mult": [width // widths[0] for width in widths],
        "num_res_blocks": [layers] * len(widths),
        "transformer_depth": [depth for depth in depths for _ in range(layers)],
        "transformer_depth_output": [depth for depth in depths for _ in range(layers + 1)],
        "transformer_depth_middle": deepest if isinstance(deepest, int) else deepest[-1],
        "context_dim": config["cross_attention_dim"],
        "use_linear_in_transformer": config["use_linear_projection"],
        "use_spatial_transformer": True,
        "use_temporal_attention": False,
        "adm_in_channels": added,
        "num_classes": "sequential" if added else None,
        "legacy": False,
    }


def _heads(checkpoint: Checkpoint) -> dict[str, int]:
    heads, widths = (
        checkpoint.architecture.unet.get("attention_head_dim", 8),
        checkpoint.architecture.unet["block_out_channels"],
    )
    if isinstance(heads, int):
        return {"num_heads": heads, "num_head_channels": -1}
    if len(head_widths := {width // count for width, count in zip(widths, heads, strict=True)}) > 1:
        raise CCEError(
            f"{checkpoint.name}'s attention heads differ in both number and width, which ComfyUI cannot build."
        )
    return {"num_heads": -1, "num_head_channels": head_widths.pop()}


def native_model(checkpoint: Checkpoint, base: Checkpoint, disable_dynamic: bool = True) -> Any:
    """In the host's precision, unless that would round away how the checkpoint differs from its base."""
    architecture, weights, device = checkpoint.architecture, _under(checkpoint, LDM_UNET), memory.get_torch_device()
    config = next(kind for kind, family in HOST_FAMILIES.items() if family == architecture.family)(
        _unet_config(checkpoint)
    )
    config.unet_config |= _heads(checkpoint)  # the constructor forces its family's
    config.latent_format.scale_factor = architecture.vae.get("scaling_factor", 0.18215)
    size = sum(math.prod(tensor.shape) for tensor in weights.values())
    dtype = memory.unet_dtype(model_params=size)
    if not survives_rounding(unet_edits(base, checkpoint), dtype):
        dtype = torch.float32
    config.set_inference_dtype(dtype, memory.unet_manual_cast(dtype, device))
    kind = comfy.model_base.ModelType.V_PREDICTION if checkpoint.schedule.predicts_v else comfy.model_base.ModelType.EPS
    model = (comfy.model_base.SDXL if architecture.family == SDXL else comfy.model_base.BaseModel)(
        config, model_type=kind
    )
    model.model_sampling.set_sigmas(((1 - checkpoint.schedule.alphas) / checkpoint.schedule.alphas).sqrt())
    fill(model.diffusion_model, weights, dtype)
    patcher = comfy.model_patcher.ModelPatcher(model, device, memory.unet_offload_device())
    patcher.set_attachments(SOURCE, {"name": checkpoint.name, "sample_size": architecture.unet["sample_size"]})
    patcher.cached_patcher_init = (native_model, (checkpoint, base))  # how the host makes a second copy
    return patcher


def native_vae(checkpoint: Checkpoint) -> Any:
    config = _require_groups_of_32(checkpoint, "vae")
    widths = config["block_out_channels"]
    shape = {
        "double_z": True,
        "z_channels": config["latent_channels"],
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": widths[0],
        "ch_mult": [width // widths[0] for width in widths],
        "num_res_blocks": config["layers_per_block"],
        "attn_resolutions": [],
    }
    tensors: dict[str, Tensor] = {
        name: tensor.read().float().clone() for name, tensor in _under(checkpoint, LDM_VAE).items()
    }
    vae = comfy.sd.VAE(tensors, config={"params": {"ddconfig": shape, "embed_dim": config["latent_channels"]}})
    if mismatch := sorted(tensors.keys() ^ vae.first_stage_model.state_dict().keys()):
        raise CCEError(f"ComfyUI's VAE does not match this model's weights: {some_of(mismatch)}.")
    vae.downscale_ratio = vae.upscale_ratio = checkpoint.architecture.vae_factor
    vae.latent_channels = config["latent_channels"]
    return vae
