"""LoRA erasures, merged into replacement weights: W + scale * up @ down, at the scale that the file records."""

import math
import re
from collections import defaultdict
from typing import Any

from torch import Tensor

from ..core.errors import CCEError, some_of
from ..files.tensors import LazyTensor, TensorFile, Weights
from .checkpoint import Checkpoint
from .folders import LORA_CONFIG, read_lora_config
from .ldm import ldm_names

PeftConfig = dict[str, Any]
LORA_KEY = re.compile(
    r"((?P<network>unet|transformer|text_encoder|text_encoder_2)\.)?(?P<peft>base_model\.model\.)?(?P<layer>.+)\."
    r"((?P<down>lora_A|lora[._]down|lora_linear_layer\.down)|(?P<up>lora_B|lora[._]up|lora_linear_layer\.up)|alpha)"
    r"(\.weight)?"
)
# By a part of their keys. Only the last is merged.
ADAPTER_KINDS = {
    "dora_scale|lora_magnitude_vector": "DoRA",
    r"\.hada_": "LoHa",
    r"\.lokr_": "LoKr",
    r"\.b?oft_": "OFT",
    r"\.lora_mid": "Tucker LoCon",
    "lora": "LoRA",
}
# PEFT's settings that the merge follows, or that have no bearing on it. Any other must be off, so a new one is refused.
# fan_in_fan_out is here because PEFT itself ignores it on linear and convolutional layers.
FOLLOWED = re.compile(
    r"r|lora_alpha|(rank|alpha|layers)_pattern|use_rslora|(target|exclude)_modules|layers_to_transform|lora_dropout"
    r"|fan_in_fan_out|task_type|peft_version|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|megatron_core|qalora_group_size|(runtime|eva|corda|astra|lora_ga|loftq)_config"
)
PLAIN_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The others, such as PiSSA, can also change the base's weights, and the file does not hold that change.
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
PEFT_DEFAULT = 8  # for both the rank and alpha


def adapter_kind(tensors: Weights) -> str | None:
    names = "\n".join(tensors)
    return next((kind for sign, kind in ADAPTER_KINDS.items() if re.search(sign, names)), None)


def is_lora(tensors: Weights) -> bool:
    """Or one of its variants."""
    return adapter_kind(tensors) is not None


def records_scale(file: TensorFile) -> bool:
    return LORA_CONFIG in file.metadata or any(name.endswith(".alpha") for name in file.tensors)


def merge_lora(file: TensorFile, base: Checkpoint) -> Weights:
    if (kind := adapter_kind(file.tensors)) not in ("LoRA", None):
        raise _not_merged(file.name, f"is a {kind} adapter")
    configs = _peft_configs(file)
    targets = _layer_spellings(base)
    layers: dict[str, Weights] = defaultdict(dict)
    keys: dict[str, re.Match[str]] = {}
    unmatched = []
    for name, tensor in file.tensors.items():
        key = LORA_KEY.fullmatch(_without_processor(name))
        target = key and targets.get(f"{key['network'] or ''}.{key['layer']}".lstrip(".").replace(".", "_"))
        if not key or not target:
            unmatched.append(name)
            continue
        part = "down" if key["down"] else "up" if key["up"] else "alpha"
        if part in layers[target]:
            raise CCEError(f"The LoRA {file.name} holds {target} twice, under two names.")
        layers[target][part] = tensor
        keys[target] = key
    if unmatched:
        raise CCEError(f"The LoRA {file.name} has keys that match nothing in {base.name}: {some_of(unmatched)}.")
    merged = {}
    for target, parts in layers.items():
        rank = _checked_rank(file.name, target, base.weights[target], parts)
        merged[target] = _merged(base.weights[target], parts, _scale(file, configs, keys[target], parts, rank))
    return merged


def _not_merged(source: str, reason: str) -> CCEError:
    return CCEError(
        f"{source} {reason}, which CCE does not merge. Merge it with the tool that trained it, and give the result."
    )


def _without_processor(name: str) -> str:
    """Before it used PEFT, diffusers kept a LoRA in each attention processor."""
    return re.sub(r"processor\.(to_\w+)_lora", r"\1.lora", name).replace(".to_out.lora", ".to_out.0.lora")


def _peft_configs(file: TensorFile) -> dict[str, PeftConfig]:
    """By network, or under "" where the file is for one network and does not name it."""
    configs: dict[str, PeftConfig] = defaultdict(dict)
    for key, value in read_lora_config(file).items():
        network, _, setting = key.rpartition(".")
        if value and not FOLLOWED.fullmatch(setting) and value not in PLAIN_VALUES.get(setting, []):
            raise _not_merged(file.name, f"is an adapter with {setting} = {value}")
        configs[network][setting] = value
    return configs


def _scale(file: TensorFile, configs: dict[str, PeftConfig], key: re.Match[str], parts: Weights, rank: int) -> float:
    layer, config = key["layer"], configs.get(key["network"] or "")
    if "alpha" in parts:
        if config or math.prod(parts["alpha"].shape) != 1:
            raise CCEError(f"The LoRA {file.name} has more than one alpha for {layer}.")
        return parts["alpha"].read().item() / rank
    if not config:
        if key["peft"] or LORA_CONFIG in file.metadata:
            raise CCEError(
                f"The scale of the LoRA {file.name} is unknown, because PEFT's config for {layer} is missing. "
                "Give the folder that holds both adapter_model.safetensors and adapter_config.json."
            )
        return 1.0
    try:
        if (stated := _setting_for(layer, config, "r", "rank_pattern")) != rank:
            raise CCEError(f"In {file.name}, {layer} has rank {rank}, but its config says {stated}.")
        alpha = _setting_for(layer, config, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (TypeError, AttributeError, re.error) as error:
        raise CCEError(f"The config of the LoRA {file.name} is not valid: {error}.") from None


def _setting_for(layer: str, config: PeftConfig, setting: str, patterns: str) -> float:
    """As in PEFT, the first pattern that matches the end of the layer's name overrides the setting."""
    for pattern, value in (config.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    return config.get(setting, PEFT_DEFAULT)


def _layer_spellings(base: Checkpoint) -> dict[str, str]:
    """kohya's, diffusers' and PEFT's names for each layer, with underscores for dots."""
    spellings: dict[str, str] = {}
    for name, ldm in ldm_names(base.architecture).items():
        if not name.endswith(".weight") or name.startswith("vae."):
            continue
        network, layer = name.removesuffix(".weight").split(".", 1)
        if network == "unet":
            original = ldm.removesuffix(".weight").removeprefix("model.diffusion_model.")
            denoiser = base.architecture.family.denoiser
            known = [f"lora_{denoiser}_{layer}", f"lora_unet_{original}", f"{denoiser}_{layer}", f"unet_{layer}", layer]
        else:
            starts = ["lora_te_", "lora_te1_", ""] if network == "text_encoder" else ["lora_te2_"]
            known = [start + inner + layer for start in [f"{network}_", *starts] for inner in ("text_model_", "")]
        spellings |= {spelling.replace(".", "_"): name for spelling in known}
    return spellings


def _checked_rank(source: str, name: str, weight: LazyTensor, parts: Weights) -> int:
    if "down" not in parts or "up" not in parts:
        raise CCEError(f"The LoRA {source} has only one of the two matrices for {name}.")
    down, up = parts["down"], parts["up"]
    rank = down.shape[0] if down.shape else 0
    found = (up.shape[:1], math.prod(up.shape[1:]), math.prod(down.shape[1:]))
    if not rank or found != (weight.shape[:1], rank, math.prod(weight.shape[1:])):
        shapes = f"{list(up.shape)} and {list(down.shape)}"
        raise CCEError(f"In {source}, the shapes {shapes} do not make the shape of {name}, {list(weight.shape)}.")
    return rank


def _merged(weight: LazyTensor, parts: Weights, scale: float) -> LazyTensor:
    def read() -> Tensor:
        update = parts["up"].read().float().flatten(1) @ parts["down"].read().float().flatten(1)
        return weight.read().float() + scale * update.view(weight.shape)

    return LazyTensor(weight.shape, read)
