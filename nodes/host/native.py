"""A checkpoint as ComfyUI's own MODEL, CLIP and VAE.

The stock loader knows only full-size architectures and passes over keys that do not match, so this one builds the
host's networks from the checkpoint's own sizes and loads them strictly.
"""

import math
from functools import cache, partial
from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management as memory
import comfy.model_patcher
import comfy.sd
import comfy.sd1_clip
import comfy.supported_models
import comfy.supported_models_base
import folder_paths
import torch
from torch import Tensor
from transformers import CLIPTextConfig

from ...cce_engine.errors import CCEError, some_of
from ...cce_engine.models.architecture import LDM_TEXT, LDM_UNET, LDM_VAE
from ...cce_engine.models.checkpoint import Checkpoint
from ...cce_engine.models.ldm import to_ldm
from ...cce_engine.models.vocabulary import Vocabulary, load_tokenizer
from ...cce_engine.tensor_files import Weights

SOURCE = "cce_source"  # the attachment that keeps a model's name and latent size on the wire


@cache
def host_tokenizer() -> Any:
    return load_tokenizer(Path(comfy.sd1_clip.__file__).with_name("sd1_tokenizer"))


def _under(checkpoint: Checkpoint, prefix: str) -> Weights:
    ldm = to_ldm(checkpoint.weights, checkpoint.architecture)
    return {name.removeprefix(prefix): tensor for name, tensor in ldm.items() if name.startswith(prefix)}


def _fill(network: Any, weights: Weights, dtype: torch.dtype) -> None:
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
    depths = [int(kind.startswith("CrossAttn")) for kind in config["down_block_types"]]
    return {
        "image_size": config["sample_size"],
        "in_channels": config["in_channels"],
        "out_channels": config["out_channels"],
        "model_channels": widths[0],
        "channel_mult": [width // widths[0] for width in widths],
        "num_res_blocks": [layers] * len(widths),
        "transformer_depth": [depth for depth in depths for _ in range(layers)],
        "transformer_depth_output": [depth for depth in depths for _ in range(layers + 1)],
        "transformer_depth_middle": 1,
        "context_dim": config["cross_attention_dim"],
        "use_linear_in_transformer": config["use_linear_projection"],
        "use_spatial_transformer": True,
        "use_temporal_attention": False,
        "adm_in_channels": None,
        "legacy": False,
    }


def native_model(checkpoint: Checkpoint, disable_dynamic: bool = True) -> Any:
    architecture, weights, device = checkpoint.architecture, _under(checkpoint, LDM_UNET), memory.get_torch_device()
    config = comfy.supported_models.SD15(_unet_config(checkpoint))
    config.unet_config["num_heads"] = architecture.unet.get("attention_head_dim", 8)  # the constructor forces 8
    config.latent_format = comfy.latent_formats.SD15(architecture.vae.get("scaling_factor", 0.18215))
    size = sum(math.prod(tensor.shape) for tensor in weights.values())
    dtype = torch.float32 if architecture.is_small else memory.unet_dtype(model_params=size)
    config.set_inference_dtype(dtype, memory.unet_manual_cast(dtype, device))
    kind = comfy.model_base.ModelType.V_PREDICTION if checkpoint.schedule.predicts_v else comfy.model_base.ModelType.EPS
    model = comfy.model_base.BaseModel(config, model_type=kind)
    model.model_sampling.set_sigmas(((1 - checkpoint.schedule.alphas) / checkpoint.schedule.alphas).sqrt())
    _fill(model.diffusion_model, weights, dtype)
    patcher = comfy.model_patcher.ModelPatcher(model, device, memory.unet_offload_device())
    patcher.set_attachments(SOURCE, {"name": checkpoint.name, "sample_size": architecture.unet["sample_size"]})
    patcher.cached_patcher_init = (native_model, (checkpoint,))  # how the host makes a second copy
    return patcher


def native_clip(checkpoint: Checkpoint) -> Any:
    config, tokenizer = CLIPTextConfig(**checkpoint.architecture.text_encoder).to_dict(), checkpoint.tokenizer
    width, length = config["hidden_size"], config["max_position_embeddings"]
    special = {"start": tokenizer.bos_token_id, "end": tokenizer.eos_token_id, "pad": tokenizer.pad_token_id}
    encoder = partial(
        comfy.sd1_clip.SDClipModel,
        textmodel_json_config=config | {"eos_token_id": special["end"]},
        max_length=length,
        special_tokens=special,
        return_projected_pooled=False,
    )
    options = {"dtype": torch.float32, "initial_device": torch.device("cpu")}
    with Vocabulary.of(tokenizer).in_folder() as folder:
        splitter = partial(
            comfy.sd1_clip.SDTokenizer, str(folder), length, embedding_size=width, pad_token=special["pad"]
        )
        target = comfy.supported_models_base.ClipTarget(
            partial(comfy.sd1_clip.SD1Tokenizer, tokenizer=splitter),
            partial(_filled_encoder, checkpoint, encoder),
        )
        return comfy.sd.CLIP(target, folder_paths.get_folder_paths("embeddings"), model_options=options)


def _filled_encoder(checkpoint: Checkpoint, encoder: Any, **options: Any) -> Any:
    model = comfy.sd1_clip.SD1ClipModel(clip_model=encoder, **options)
    transformer, weights = model.clip_l.transformer, _under(checkpoint, LDM_TEXT)
    vocabulary, width = weights["embeddings.token_embedding.weight"].shape
    transformer.set_input_embeddings(model.clip_l.operations.Embedding(vocabulary, width))  # the host fixes its size
    _fill(transformer.text_model, weights, torch.float32)
    transformer.text_projection.load_state_dict({"weight": torch.eye(width)}, assign=True)
    return model.requires_grad_(False)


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
    vae = comfy.sd.VAE(
        tensors,
        config={"params": {"ddconfig": shape, "embed_dim": config["latent_channels"]}},
        dtype=torch.float32 if checkpoint.architecture.is_small else None,
    )
    if mismatch := sorted(tensors.keys() ^ vae.first_stage_model.state_dict().keys()):
        raise CCEError(f"ComfyUI's VAE does not match this model's weights: {some_of(mismatch)}.")
    vae.downscale_ratio = vae.upscale_ratio = checkpoint.architecture.vae_factor
    return vae
