"""The model on a node's wires, as a checkpoint for the engine. What cannot be carried over is refused by name."""

from dataclasses import replace
from functools import partial
from typing import Any

import comfy.lora
import comfy.model_management as memory
import comfy.model_sampling as sampling
import comfy.supported_models
import torch
from torch import Tensor

from ...cce_engine.errors import CCEError
from ...cce_engine.guidance import Guard
from ...cce_engine.models.architecture import LDM_TEXT, LDM_UNET, LDM_VAE, derive_architecture
from ...cce_engine.models.checkpoint import Checkpoint, weights_from_ldm
from ...cce_engine.models.families import require_supported, unsupported
from ...cce_engine.models.model import Builder
from ...cce_engine.models.schedule import Schedule
from ...cce_engine.progress import Progress
from ...cce_engine.tensor_files import LazyTensor, Weights
from .guarding import GUARD
from .native import SOURCE

HOST_UNET = "diffusion_model."
HOST_TEXT = "clip_l.transformer.text_model."
CARRIED_OBJECTS = ("model_sampling", "manual_cast_dtype")
HARMLESS_OPTIONS = ("transformer_options", "disable_cfg1_optimization", "to_load_options")


def host_builder(dtype: str, resolution: int, progress: Progress) -> Builder:
    memory.unload_all_models()  # the host does not count the engine's copy, so it cannot make room by itself
    memory.soft_empty_cache()
    return Builder(str(memory.get_torch_device()), dtype, resolution or None, progress)


def read_wires(model: Any, clip: Any, vae: Any) -> tuple[Checkpoint, Guard | None]:
    """The wired model exactly: its patched weights, clip skip, noise schedule, prediction type and guard."""
    checkpoint = wired_checkpoint(model, clip, vae, patched=True)
    if patches := [*_other_patches(model), *_other_patches(clip.patcher), *clip.tokenizer_options]:
        raise CCEError(
            f"The wires carry patches that are not weights ({', '.join(patches)}), so CCE would test another model "
            "than the one you wired. Connect it before the nodes that add them."
        )
    return replace(_with_clip_skip(checkpoint, clip.layer_idx), schedule=_schedule(model)), model.get_attachment(GUARD)


def wired_checkpoint(model: Any, clip: Any, vae: Any, patched: bool) -> Checkpoint:
    config, source = model.model.model_config, model.get_attachment(SOURCE) or {}
    if not isinstance(config, comfy.supported_models.SD15):
        raise unsupported("The wired MODEL", type(config).__name__)
    if type(clip.cond_stage_model).__name__ != "SD1ClipModel":
        raise unsupported("The wired CLIP", type(clip.cond_stage_model).__name__)
    ldm = _weights(model, HOST_UNET, LDM_UNET, patched) | _weights(clip.patcher, HOST_TEXT, LDM_TEXT, patched)
    require_supported("The wired MODEL", ldm)
    if vae is not None:
        ldm |= _vae_weights(vae)
    architecture = derive_architecture(ldm)
    architecture.unet.update(
        attention_head_dim=config.unet_config["num_heads"], sample_size=source.get("sample_size", 64)
    )
    layers = clip.cond_stage_model.clip_l.transformer.text_model.encoder.layers
    architecture.text_encoder.update(
        num_attention_heads=layers[0].self_attn.heads, hidden_act=_activation(layers[0].mlp)
    )
    if vae is not None:
        architecture.vae.update(scaling_factor=model.model.latent_format.scale_factor)
    widths = architecture.unet["cross_attention_dim"], architecture.text_encoder["hidden_size"]
    if widths[0] != widths[1]:
        raise CCEError(
            f"MODEL reads text {widths[0]} wide, but CLIP writes it {widths[1]} wide: they do not belong together."
        )
    name = source.get("name", "the wired model")
    tokenizer, schedule = clip.tokenizer.clip_l.tokenizer, Schedule(torch.ones(1))
    return Checkpoint(name, architecture, weights_from_ldm(name, ldm, architecture), tokenizer, schedule)


def _activation(mlp: Any) -> str:
    return "gelu" if mlp.activation is torch.nn.functional.gelu else "quick_gelu"


def _weights(patcher: Any, host_prefix: str, ldm_prefix: str, patched: bool) -> Weights:
    """Clones of a wire share one module, whose state shows whichever patches were loaded last; this does not."""
    entries = patcher.get_key_patches(host_prefix)
    originals = {key: entry[:1] for key, entry in entries.items()}

    def read(key: str) -> Tensor:
        (weight, convert), *patches = entries[key]
        weight = convert(weight.detach().to("cpu", torch.float32, copy=True), inplace=True)
        return comfy.lora.calculate_weight(patches, weight, key, original_weights=originals) if patched else weight

    return {
        ldm_prefix + key.removeprefix(host_prefix): LazyTensor(tuple(entry[0][0].shape), partial(read, key))
        for key, entry in entries.items()
    }


def _vae_weights(vae: Any) -> Weights:
    tensors = vae.get_sd()
    if "post_quant_conv.weight" not in tensors or vae.latent_channels != 4:
        raise CCEError("The wired VAE is not Stable Diffusion's own kind (TAESD, say, or another family's).")
    return {LDM_VAE + key: LazyTensor.of(tensor) for key, tensor in tensors.items()}


def _other_patches(patcher: Any) -> list[str]:
    names = [name for name in patcher.object_patches if name not in CARRIED_OBJECTS]
    names += [name for name, value in patcher.model_options.items() if value and name not in HARMLESS_OPTIONS]
    for name, value in patcher.model_options["transformer_options"].items():
        names += list(map(str, value)) if isinstance(value, dict) else [name]
    for kind, keyed in (*patcher.wrappers.items(), *patcher.callbacks.items()):
        names += [f"{key or 'a hook'} on {kind}" for key, functions in keyed.items() if functions and key != GUARD]
    tables = ("weight_wrapper_patches", "hook_patches", "forced_hooks", "injections")
    return names + [table for table in tables if getattr(patcher, table, None)]


def _schedule(model: Any) -> Schedule:
    settings = model.get_model_object("model_sampling")
    denoised = type(settings).calculate_denoised
    known = (sampling.EPS.calculate_denoised, sampling.V_PREDICTION.calculate_denoised)
    if not isinstance(settings, sampling.ModelSamplingDiscrete) or denoised not in known:
        kinds = " and ".join(base.__name__ for base in type(settings).__bases__)
        raise CCEError(f"The MODEL's sampling is set to {kinds}. CCE supports discrete eps and v_prediction only.")
    return Schedule(1 / (1 + settings.sigmas.detach().cpu().float() ** 2), denoised is known[1])


def _with_clip_skip(checkpoint: Checkpoint, layer: int | None) -> Checkpoint:
    """Stopping at an earlier layer and then normalising is the same as having fewer layers."""
    config = checkpoint.architecture.text_encoder
    if layer is None or abs(layer) > config["num_hidden_layers"]:
        return checkpoint
    kept = config | {"num_hidden_layers": layer % config["num_hidden_layers"] + 1}
    architecture = replace(checkpoint.architecture, text_encoder=kept)
    weights = {name: checkpoint.weights[name] for name in architecture.shapes}
    return replace(checkpoint, architecture=architecture, weights=weights)
