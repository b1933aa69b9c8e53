"""FLUX.1 on a node's wires. The host fuses layers that diffusers keeps apart, so those weights are views of its own."""

import math
from typing import Any

import comfy.model_sampling as sampling
import comfy.utils
from torch import Tensor

from ...cce_engine.core.errors import CCEError, some_of
from ...cce_engine.files.tensors import LazyTensor, Weights
from ...cce_engine.weights.architecture import (
    LDM_TEXT,
    LDM_VAE,
    Architecture,
    derive_text_encoder,
    derive_vae,
    how_many,
)
from ...cce_engine.weights.checkpoint import Checkpoint, weights_from_ldm
from ...cce_engine.weights.families import FLUX
from ...cce_engine.weights.flux import FluxArchitecture
from ...cce_engine.weights.schedule import Schedule
from .weights import HOST_TEXT, HOST_UNET, clip_settings, host_weights, vae_weights

HOST_T5 = "t5xxl.transformer."


def flux_checkpoint(name: str, model: Any, clip: Any, vae: Any, patched: bool) -> Checkpoint:
    if patched and clip.layer_idx is not None:
        raise CCEError(f"CCE reads {FLUX.name}'s text encoders at their last layers only. Leave the clip skip out.")
    ldm = host_weights(clip.patcher, f"clip_l.{HOST_TEXT}", LDM_TEXT, patched)
    ldm |= {} if vae is None else vae_weights(vae, model.model.latent_format.latent_channels, FLUX.name)
    t5, transformer = (
        host_weights(clip.patcher, HOST_T5, "", patched),
        host_weights(model, HOST_UNET, HOST_UNET, patched),
    )
    architecture = FluxArchitecture(
        unet=_transformer_config(model.model.diffusion_model.params),
        text_encoder=derive_text_encoder(ldm, FLUX.encoders[0]) | clip_settings(clip.cond_stage_model.clip_l),
        text_encoder_2=_t5_config(t5),
        vae={} if vae is None else _vae_config(ldm, model.model.latent_format),
        text_length=clip.tokenizer.t5xxl.min_length,
    )
    architecture.require_usual(name)
    keys = transformer_keys(architecture)
    places = {ours: (place,) if isinstance(place, str) else place for ours, place in keys.items()}
    if odd := sorted(transformer.keys() ^ {key for key, *_ in places.values()}):
        raise CCEError(f"{name} is not {FLUX.name} dev or schnell: it differs from them in {some_of(odd)}.")
    weights = {ours: _part(transformer[key], *rest) for ours, (key, *rest) in places.items()}
    weights |= weights_from_ldm(name, ldm, architecture) | {f"text_encoder_2.{key}": each for key, each in t5.items()}
    first, second = clip.tokenizer.clip_l.tokenizer, clip.tokenizer.t5xxl.tokenizer
    return Checkpoint(name, architecture, weights, first, Schedule.of_flow(0), tokenizer_2=second)


def transformer_keys(architecture: Architecture) -> dict[str, Any]:
    """Each weight's place as the host's patches name it: a key, perhaps with some rows or a reordering."""
    config = architecture.unet
    sizes = {"depth": config["num_layers"], "depth_single_blocks": config["num_single_layers"]}
    sizes["hidden_size"] = config["num_attention_heads"] * config["attention_head_dim"]
    places = comfy.utils.flux_to_diffusers(sizes, HOST_UNET)
    return {name: places[name.removeprefix("unet.")] for name in architecture.shapes if name.startswith("unet.")}


def _part(whole: LazyTensor, rows: tuple[int, int, int] | None = None, reorder: Any = None) -> LazyTensor:
    if rows is None:
        return LazyTensor(whole.shape, lambda: reorder(whole.read())) if reorder else whole
    shape, whole_stored = (rows[2], *whole.shape[1:]), whole.stored
    if whole_stored is None:
        return LazyTensor(shape, lambda: whole.read().narrow(*rows))

    def stored() -> tuple[Tensor, float]:
        values, scale = whole_stored()
        return values.narrow(*rows), scale

    return LazyTensor(shape, lambda: stored()[0].cpu().float() * stored()[1], stored)


def _transformer_config(params: Any) -> dict[str, Any]:
    return {
        "in_channels": params.in_channels * params.patch_size**2,
        "num_layers": params.depth,
        "num_single_layers": params.depth_single_blocks,
        "num_attention_heads": params.num_heads,
        "attention_head_dim": params.hidden_size // params.num_heads,
        "axes_dims_rope": params.axes_dim,
        "joint_attention_dim": params.context_in_dim,
        "pooled_projection_dim": params.vec_in_dim or 0,
        "guidance_embeds": params.guidance_embed,
    }


def _t5_config(t5: Weights) -> dict[str, Any]:
    attention, feed_forward = (
        "encoder.block.0.layer.0.SelfAttention.",
        "encoder.block.{}.layer.1.DenseReluDense.wo.weight",
    )
    buckets, heads = t5[attention + "relative_attention_bias.weight"].shape
    vocabulary, width = t5["shared.weight"].shape
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_ff": t5[feed_forward.format(0)].shape[1],
        "d_kv": t5[attention + "q.weight"].shape[0] // heads,
        "num_heads": heads,
        "num_layers": how_many(t5, feed_forward),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def _vae_config(ldm: Weights, latent_format: Any) -> dict[str, Any]:
    convolutions = {f"use_{layer}": f"{LDM_VAE}{layer}.weight" in ldm for layer in ("quant_conv", "post_quant_conv")}
    scales = {"scaling_factor": latent_format.scale_factor, "shift_factor": latent_format.shift_factor}
    return derive_vae(ldm, FLUX) | convolutions | scales


def flow_schedule(settings: Any) -> Schedule | None:
    """None unless the host samples as a plain flow."""
    if type(settings).calculate_denoised is not sampling.CONST.calculate_denoised:
        return None
    if isinstance(settings, sampling.ModelSamplingFlux):
        return Schedule.of_flow(settings.shift)
    is_plain = isinstance(settings, sampling.ModelSamplingDiscreteFlow) and settings.multiplier == 1
    return Schedule.of_flow(math.log(settings.shift)) if is_plain and getattr(settings, "noise_scale", 1) == 1 else None
