"""The ways in which erasures are published, each mapped onto the engine's weight names."""

import re
from dataclasses import replace

import torch

from ..core.errors import CCEError, some_of
from ..files.embeddings import is_embedding
from ..files.tensors import LazyTensor, TensorFile, Weights
from .adapters import adapter_method
from .architecture import LDM_TEXT, LDM_UNET, LDM_VAE, TOKEN_TABLE
from .checkpoint import Checkpoint, require_shapes
from .families import require_family
from .folders import LORA_CONFIG
from .ldm import LDM_EMA, as_linear, ema_name, ldm_names, ldm_tensors
from .lora import adapter_kind, is_lora, merge_lora

# What whole checkpoints carry beside their networks: the noise schedule, counters, markers, unused CLIP heads,
# and the words of a Textual Inversion or DreamBooth trainer, which no host reads.
NOT_WEIGHTS = re.compile(
    r"(\w*(alphas|betas|posterior)\w*|logvar|v_pred|ztsnr|model_ema\.(decay|num_updates)|(model_sampling|denoiser)\..*"
    r"|.*(position_ids|attn_mask)|.*\.(logit_scale|text_projection(\.weight)?)|(first_stage_model\.)?loss\..*"
    r"|embedding_manager\..*)"
)
TEXT_KEY = re.compile(
    r"text_encoder(_2)?\.|text_model\.|cond_stage_model\.|conditioner\.|embeddings?\.(token|position)_embedding\.|encoder\.layers\.|final_layer_norm"
)
UNET_KEY = re.compile(
    r"(model\.)?diffusion_model\.|unet\.|(down|mid|up|input|middle|output)_blocks?\.|conv_(in|out|norm_out)\.|time_embed"
)
TRANSFORMER_KEY = re.compile(r"transformer\.|(single_)?transformer_blocks\.|(context|x)_embedder\.|time_text_embed\.")


def describe_layout(file: TensorFile) -> str:
    tensors = ldm_tensors(file.tensors)
    if kind := adapter_method(file) or adapter_kind(tensors):
        return f"{kind}, {file.container}"
    spelling = "CompVis" if any(name.startswith((LDM_UNET, LDM_TEXT, LDM_VAE)) for name in tensors) else "diffusers"
    return f"{' + '.join(sorted(parts_of(file))) or 'no'} weights, {spelling} names, {file.container}"


def parts_of(file: TensorFile) -> set[str]:
    return {_part_of(name) for name in ldm_tensors(file.tensors) if not NOT_WEIGHTS.fullmatch(name)}


def _part_of(name: str) -> str:
    if name == "embed" or TEXT_KEY.match(name):
        return "text encoder"
    if name.startswith((LDM_VAE, "vae.")):
        return "VAE"
    if name.startswith(LDM_EMA):
        return "EMA"
    if TRANSFORMER_KEY.match(name):
        return "transformer"
    return "UNet" if UNET_KEY.match(name) else "unknown"


def replacements(file: TensorFile, base: Checkpoint) -> tuple[Weights, Weights]:
    """The file's plain weights and its EMA weights. Every key must find its place in `base`."""
    if is_embedding(file):
        raise CCEError(f"{file.name} is an embedding, not an erasure.")
    tensors = ldm_tensors(file.tensors)
    require_family(file.name, tensors, base.architecture.family)
    if is_lora(tensors) or LORA_CONFIG in file.metadata:
        return merge_lora(replace(file, tensors=tensors), base), {}
    rows = tensors.pop("embed", None)
    if not base.architecture.vae:
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith((LDM_VAE, "vae."))}
    spellings = _spellings(base)
    if unmatched := [key for key in tensors if key not in spellings and not NOT_WEIGHTS.fullmatch(key)]:
        raise CCEError(f"{file.name} has keys that match nothing in {base.name}: {some_of(unmatched)}.")
    plain: Weights = {}
    ema: Weights = {}
    for key in (key for key in tensors if key in spellings):
        name = spellings[key]
        found = ema if key.startswith(LDM_EMA) else plain
        tensor = as_linear(tensors[key], base.weights[name].shape)
        if name in found and not torch.equal(found[name].read(), tensor.read()):
            raise CCEError(f"{file.name} holds two different values for {name}.")
        found[name] = tensor
    for weights in (plain, ema):
        require_shapes(file.name, weights, base.architecture.shapes)
    if rows:
        plain[TOKEN_TABLE] = _with_last_rows(file.name, plain.get(TOKEN_TABLE, base.weights[TOKEN_TABLE]), rows)
    return plain, ema


def _spellings(base: Checkpoint) -> dict[str, str]:
    spellings: dict[str, str] = {}
    for name, ldm in ldm_names(base.architecture).items():
        network, key = name.split(".", 1)
        known = [name, ldm]
        if network == "unet":
            known += [key, f"{base.architecture.family.denoiser}.{key}"]
            known += [ldm.removeprefix("model."), ldm.removeprefix(LDM_UNET), ema_name(ldm)]
        elif network == "text_encoder":
            wrapped = key.replace("embeddings.", "embedding.")  # AdvUnlearn's second name for each tensor
            known += [key, f"text_model.{key}", f"text_encoder.text_model.{key}", wrapped]
        elif network == "text_encoder_2":
            known += [f"text_encoder_2.text_model.{key}"]
        spellings |= dict.fromkeys(known, name)
    return spellings


def _with_last_rows(source: str, table: LazyTensor, rows: LazyTensor) -> LazyTensor:
    """Ablating Concepts stores the last rows of the token table, or all of them."""
    count = rows.shape[0] if len(rows.shape) == 2 else 1
    if rows.shape[-1:] != table.shape[1:] or len(rows.shape) > 2 or not 0 < count <= table.shape[0]:
        raise CCEError(f"In {source}, embed has shape {list(rows.shape)}, but the token table is {list(table.shape)}.")
    return LazyTensor(
        table.shape, lambda: torch.cat([table.read()[:-count].float(), rows.read().float().view(count, -1)])
    )
