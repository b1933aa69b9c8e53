"""The model on a node's wires, as a checkpoint for the engine. What cannot be carried over is refused by name."""

from dataclasses import replace
from typing import Any

import comfy.model_management as memory
import comfy.model_sampling as sampling
import torch

from ...cce_engine.backbones.loader import Loader
from ...cce_engine.core.errors import CCEError
from ...cce_engine.core.progress import Progress
from ...cce_engine.defences.defence import Guard
from ...cce_engine.files.tensors import Weights
from ...cce_engine.weights.adapters import with_adapter
from ...cce_engine.weights.architecture import LDM_TEXTS, LDM_UNET, Architecture, derive_architecture
from ...cce_engine.weights.checkpoint import SD2_V_SAMPLE_SIZE, Checkpoint, weights_from_ldm
from ...cce_engine.weights.families import FLUX, SD2, SDXL, require_supported, unsupported
from ...cce_engine.weights.ldm import ldm_names
from ...cce_engine.weights.schedule import Schedule
from ...cce_engine.weights.stored_text import PROJECTION
from .defending import ADAPTER
from .flux import HOST_T5, flow_schedule, flux_checkpoint, transformer_keys
from .guarding import GUARD
from .native import HOST_FAMILIES, SOURCE
from .prompts import ENCODE
from .weights import HOST_TEXT, HOST_UNET, clip_settings, host_weights, vae_weights

HOST_PROJECTION = f"clip_g.transformer.{PROJECTION}"
CARRIED_OBJECTS = ("model_sampling", "manual_cast_dtype", ENCODE)
CARRIED_WRAPPERS = (GUARD, ADAPTER)
HARMLESS_OPTIONS = ("transformer_options", "disable_cfg1_optimization", "to_load_options")


def host_device() -> torch.device:
    return memory.get_torch_device()


def host_loader(dtype: str, resolution: int, progress: Progress) -> Loader:
    memory.unload_all_models()  # the host does not count the engine's copy, so it cannot make room by itself
    memory.soft_empty_cache()
    device = host_device()
    return Loader(str(device), host_dtype(device) if dtype == "auto" else dtype, resolution or None, progress)


def host_dtype(device: torch.device) -> str:
    """By the host's flags and its list of cards whose fp16 is broken. It gives bf16 only if a flag asks for that."""
    chosen = memory.unet_dtype(device, supported_dtypes=[torch.float16, torch.float32])
    if chosen == torch.bfloat16:
        return "bf16"
    return "fp16" if chosen.itemsize <= 2 and memory.should_use_fp16(device) else "fp32"


def read_wires(model: Any, clip: Any, vae: Any) -> tuple[Checkpoint, Guard | None]:
    """The wired model exactly: its patched weights, clip skip, noise schedule, prediction type, adapter and guard."""
    checkpoint = wired_checkpoint(model, clip, vae, patched=True)
    if patches := [*_other_patches(model), *_other_patches(clip.patcher), *clip.tokenizer_options]:
        raise CCEError(
            f"The wires carry patches that are not weights ({', '.join(patches)}), so CCE would test another model "
            "than the one you wired. Connect it before the nodes that add them."
        )
    checkpoint = with_adapter(checkpoint, model.get_attachment(ADAPTER))
    return replace(checkpoint, schedule=_schedule(model, checkpoint)), model.get_attachment(GUARD)


def wired_checkpoint(model: Any, clip: Any, vae: Any, patched: bool) -> Checkpoint:
    """Unless `patched`, as it was loaded: without weight patches or clip skip."""
    config, source = model.model.model_config, model.get_attachment(SOURCE) or {}
    if type(config) not in HOST_FAMILIES:
        raise unsupported("The wired MODEL", type(config).__name__)
    family = HOST_FAMILIES[type(config)]
    encoders = dict(clip.cond_stage_model.named_children())
    if list(encoders) != [encoder.key for encoder in family.encoders]:
        raise CCEError(
            f"MODEL is {family.name}, but CLIP is {type(clip.cond_stage_model).__name__}: they do not belong together."
        )
    name = source.get("name", "the wired model")
    if model.patches and model.patches_uuid != source.get("named_patches"):
        name += " + other nodes' patches"
    if family == FLUX:
        return flux_checkpoint(name, model, clip, vae, patched)
    ldm = host_weights(model, HOST_UNET, LDM_UNET, patched)
    require_supported("The wired MODEL", ldm)
    for encoder in family.encoders:
        ldm |= host_weights(clip.patcher, f"{encoder.key}.{HOST_TEXT}", LDM_TEXTS[encoder.network], patched)
    if family == SDXL:
        ldm |= host_weights(clip.patcher, HOST_PROJECTION, LDM_TEXTS["text_encoder_2"] + PROJECTION, patched)
    ldm |= {} if vae is None else vae_weights(vae, 4, "Stable Diffusion")
    architecture = _architecture(ldm, model, list(encoders.values()))
    first = family.encoders[0].key
    weights, tokenizer = weights_from_ldm(name, ldm, architecture), getattr(clip.tokenizer, first).tokenizer
    layer = clip.layer_idx if patched and clip.layer_idx is not None else encoders[first].options_default[1]
    return _with_clip_skip(Checkpoint(name, architecture, weights, tokenizer, Schedule(torch.ones(1))), layer)


def _architecture(ldm: Weights, model: Any, encoders: list[Any]) -> Architecture:
    """What the weights cannot tell is read from the host's own networks."""
    architecture, config = derive_architecture(ldm), model.model.model_config.unet_config
    heads, widths = config["num_heads"], architecture.unet["block_out_channels"]
    architecture.unet["attention_head_dim"] = (
        heads if heads > 0 else [width // config["num_head_channels"] for width in widths]
    )
    if source := model.get_attachment(SOURCE):
        architecture.unet["sample_size"] = source.get("sample_size", architecture.unet["sample_size"])
    elif architecture.family == SD2 and model.model.model_type.name == "V_PREDICTION":
        architecture.unet["sample_size"] = SD2_V_SAMPLE_SIZE
    for text, encoder in zip((architecture.text_encoder, architecture.text_encoder_2), encoders, strict=False):
        text.update(clip_settings(encoder))
    if architecture.vae:
        architecture.vae.update(scaling_factor=model.model.latent_format.scale_factor)
    read, written = architecture.unet["cross_attention_dim"], sum(architecture.text_widths)
    if read != written:
        raise CCEError(f"MODEL reads text {read} wide, but CLIP writes it {written} wide: they do not belong together.")
    return replace(architecture, padding=[encoder.special_tokens["pad"] for encoder in encoders])


def host_keys(architecture: Architecture) -> dict[str, Any]:
    """The key under which the host patches each of the engine's UNet and text encoder weights."""
    names = ldm_names(architecture)
    keys = {name: HOST_UNET + ldm.removeprefix(LDM_UNET) for name, ldm in names.items() if ldm.startswith(LDM_UNET)}
    if architecture.family == FLUX:
        keys = transformer_keys(architecture)
    for encoder in architecture.family.encoders:
        prefix = HOST_T5 if encoder == FLUX.encoders[1] else f"{encoder.key}.{HOST_TEXT}"
        for key in (name.split(".", 1)[1] for name in names if name.startswith(f"{encoder.network}.")):
            keys[f"{encoder.network}.{key}"] = HOST_PROJECTION if key == PROJECTION else prefix + key
    return keys


def _other_patches(patcher: Any) -> list[str]:
    names = [name for name in patcher.object_patches if name not in CARRIED_OBJECTS]
    names += [name for name, value in patcher.model_options.items() if value and name not in HARMLESS_OPTIONS]
    for name, value in patcher.model_options["transformer_options"].items():
        names += list(map(str, value)) if isinstance(value, dict) else [name]
    for kind, keyed in (*patcher.wrappers.items(), *patcher.callbacks.items()):
        others = (key for key, functions in keyed.items() if functions and key not in CARRIED_WRAPPERS)
        names += [f"{key or 'a hook'} on {kind}" for key in others]
    tables = ("weight_wrapper_patches", "hook_patches", "forced_hooks", "injections")
    return names + [table for table in tables if getattr(patcher, table, None)]


def _schedule(model: Any, checkpoint: Checkpoint) -> Schedule:
    settings = model.get_model_object("model_sampling")
    denoised = type(settings).calculate_denoised
    known = (sampling.EPS.calculate_denoised, sampling.V_PREDICTION.calculate_denoised)
    if checkpoint.schedule.flow:
        if schedule := flow_schedule(settings):
            return schedule
    elif isinstance(settings, sampling.ModelSamplingDiscrete) and denoised in known:
        return Schedule(1 / (1 + settings.sigmas.detach().cpu().float() ** 2), denoised is known[1])
    kinds = " and ".join(base.__name__ for base in type(settings).__bases__)
    supported = "its own flow, with any shift," if checkpoint.schedule.flow else "discrete eps and v_prediction"
    raise CCEError(f"The MODEL's sampling is set to {kinds}. CCE supports {supported} only.")


def _with_clip_skip(checkpoint: Checkpoint, layer: int | None) -> Checkpoint:
    """Stopping at an earlier layer and then normalising is the same as having fewer layers."""
    config = checkpoint.architecture.text_encoder
    if checkpoint.architecture.family == SDXL and layer is not None:  # it does not normalise, and pools the last layer
        if abs(layer) > config["num_hidden_layers"]:
            raise CCEError(
                f"Clip skip {layer} goes past the {config['num_hidden_layers']} layers of the first text encoder."
            )
        return replace(checkpoint, architecture=replace(checkpoint.architecture, text_layer=layer))
    if layer is None or abs(layer) > config["num_hidden_layers"]:
        return checkpoint
    kept = config | {"num_hidden_layers": layer % config["num_hidden_layers"] + 1}
    architecture = replace(checkpoint.architecture, text_encoder=kept)
    weights = {name: checkpoint.weights[name] for name in architecture.shapes}
    return replace(checkpoint, architecture=architecture, weights=weights)
