"""A whole model, described but not yet in memory. Files, folders and hosts' wires all become one of these."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.choices import WEIGHT_SETS
from ..core.errors import CCEError, require_choice, some_of
from ..core.progress import Progress, Update, silent
from ..files.paths import PathLike
from ..files.reading import read_json
from ..files.tensors import LazyTensor, Weights, read_tensor_file, write_tensor_file
from .architecture import LDM_TEXT, LDM_UNET, LDM_VAE, NETWORKS, TOKEN_TABLE, Architecture, derive_architecture
from .families import FLUX, SD2, require_supported
from .flux import DEV_TEXT_LENGTH, SCHNELL_TEXT_LENGTH, FluxArchitecture
from .folders import display_name, locate, read_pipeline, require_supported_pipeline
from .ldm import as_linear, ema_name, ldm_names, ldm_tensors, to_ldm
from .prediction import predicts_v
from .schedule import SD_SCHEDULE, Schedule
from .stored_text import as_stored
from .vocabulary import CLIP_VOCABULARY_SIZE, Vocabulary, clip_tokenizer, load_tokenizer

SD2_V_SAMPLE_SIZE = 96
PARTS = ("unet", "text_encoder", "vae", "tokenizer", "scheduler")
log = logging.getLogger("cce")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    architecture: Architecture
    weights: Weights
    tokenizer: Any
    schedule: Schedule
    added_words: dict[str, Tensor] = field(default_factory=dict)  # tokens beyond the vocabulary, each [1, width]
    other_weights: Weights = field(default_factory=dict)  # of a file's EMA and plain UNets, the one not in use
    live: Mapping[str, Any] = field(default_factory=dict)  # by network: a user's own, which run as they are
    tokenizer_2: Any = None  # where the second encoder has a vocabulary of its own

    @property
    def stored_weights(self) -> Weights:
        """Those from which CCE builds networks."""
        return {name: lazy for name, lazy in self.weights.items() if name.partition(".")[0] not in self.live}

    def __post_init__(self) -> None:
        shapes, weights = self.architecture.shapes, self.stored_weights
        if missing := [name for name in shapes if name not in weights and name.partition(".")[0] not in self.live]:
            raise CCEError(f"{self.name} lacks weights that its architecture needs: {some_of(missing)}.")
        if unknown := [name for name in weights if name not in shapes]:
            raise CCEError(f"{self.name} has weights that its architecture has no place for: {some_of(unknown)}.")
        require_shapes(self.name, weights, shapes)


def require_shapes(source: str, weights: Weights, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, tensor in weights.items():
        if tensor.shape != shapes[name]:
            raise CCEError(
                f"In {source}, {name} has shape {list(tensor.shape)}, but the model needs {list(shapes[name])}."
            )


def open_checkpoint(source: PathLike, weights: str = "auto", tokenizer: Any = None) -> Checkpoint:
    """`source` is a diffusers folder, a Hub id or a single file. A host may lend CLIP's `tokenizer`."""
    require_choice("set of weights", weights, WEIGHT_SETS)
    path = locate(source)
    return _from_folder(path, display_name(source)) if path.is_dir() else _from_single_file(path, weights, tokenizer)


def _from_folder(folder: Path, name: str) -> Checkpoint:
    require_supported_pipeline(folder, name)
    weights = read_pipeline(folder).tensors
    require_supported(name, weights)
    if (folder / FLUX.denoiser).is_dir():
        return _from_flux_folder(folder, name, weights)
    is_xl = any(key.startswith("unet.add_embedding.") for key in weights)
    parts = (*PARTS, "text_encoder_2", "tokenizer_2") if is_xl else PARTS
    _require_parts(folder, parts)
    configs = {network: read_json(folder / network / "config.json") for network in NETWORKS if network in parts}
    configs["unet"] = corrected_unet_config(configs["unet"])
    tokenizer, *others = (load_tokenizer(folder / part) for part in parts if part.startswith("tokenizer"))
    weights, added_words = split_added_words(weights, tokenizer)
    configs["text_encoder"]["vocab_size"] = weights[TOKEN_TABLE].shape[0] if TOKEN_TABLE in weights else 1
    schedule = Schedule.from_config(read_json(folder / "scheduler" / "scheduler_config.json"))
    architecture = Architecture(**configs, padding=[each.pad_token_id for each in (tokenizer, *others)])  # type: ignore[arg-type]
    if unusual := architecture.unusual_settings():
        raise CCEError(f"{name}'s UNet is not Stable Diffusion's own kind: it has {some_of(unusual)}.")
    return Checkpoint(name, architecture, weights, tokenizer, schedule, added_words)


def _require_parts(folder: Path, parts: tuple[str, ...]) -> None:
    if missing := [part for part in parts if not (folder / part).is_dir()]:
        raise CCEError(f"{folder} is not a whole diffusers pipeline: it has no {some_of(missing, 5)} folder.")


def _from_flux_folder(folder: Path, name: str, weights: Weights) -> Checkpoint:
    _require_parts(folder, (*PARTS[1:], "text_encoder_2", "tokenizer_2"))
    transformer, clip, t5, vae = (read_json(folder / part / "config.json") for part in (FLUX.denoiser, *NETWORKS[1:]))
    tokenizer, t5_tokenizer = load_tokenizer(folder / "tokenizer"), load_tokenizer(folder / "tokenizer_2", is_t5=True)
    split_added_words(weights, tokenizer)  # refuses any
    length = DEV_TEXT_LENGTH if transformer.get("guidance_embeds") else SCHNELL_TEXT_LENGTH
    architecture = FluxArchitecture(transformer, clip, vae, t5, text_length=min(length, t5_tokenizer.model_max_length))
    architecture.require_usual(name)
    schedule = Schedule.from_flow_config(read_json(folder / "scheduler" / "scheduler_config.json"))
    return Checkpoint(name, architecture, weights, tokenizer, schedule, tokenizer_2=t5_tokenizer)


def corrected_unet_config(config: dict[str, Any]) -> dict[str, Any]:
    """Early conversions of SD 1.x give a sample size of 32. diffusers corrects them too."""
    is_wrong = config["block_out_channels"][0] == 320 and (config.get("sample_size") or 0) < 64
    return config | {"sample_size": 64} if is_wrong else config


def split_added_words(weights: Weights, tokenizer: Any) -> tuple[Weights, dict[str, Tensor]]:
    """Takes added tokens out of the token table, so that the table keeps the size that every host expects."""
    size = tokenizer.vocab_size
    added = {token: index for token, index in tokenizer.get_added_vocab().items() if index >= size}
    if not added or TOKEN_TABLE not in weights:
        return weights, {}
    if any(name.startswith("text_encoder_2.") for name in weights):
        raise CCEError(f"The pipeline has added tokens ({some_of(added)}), which CCE reads for SD 1 and 2 only.")
    table = weights[TOKEN_TABLE]
    if max(added.values()) >= table.shape[0]:
        raise CCEError(f"The tokenizer has added tokens ({some_of(added)}) that the text encoder has no rows for.")
    words = {token: table.read()[index : index + 1].float().clone() for token, index in added.items()}
    return weights | {TOKEN_TABLE: LazyTensor((size, table.shape[1]), lambda: table.read()[:size])}, words


def architecture_of(name: str, ldm: Weights) -> Architecture:
    require_supported(name, ldm)
    parts = {"UNet": LDM_UNET, "text encoder": LDM_TEXT, "VAE": LDM_VAE}
    if missing := [part for part, prefix in parts.items() if not any(key.startswith(prefix) for key in ldm)]:
        raise CCEError(
            f"{name} is not a whole checkpoint: it has no {' or '.join(missing)} under the usual names. "
            "If it is an erasure, give it as the erasure, together with the model that it was made from."
        )
    try:
        return derive_architecture(ldm)
    except KeyError as error:
        raise CCEError(f"{name} lacks a weight that Stable Diffusion needs: {error.args[0]}.") from None


def weights_from_ldm(name: str, ldm: Weights, architecture: Architecture) -> Weights:
    names = ldm_names(architecture)
    known = set(names.values())
    if unknown := [key for key in ldm if key.startswith(LDM_UNET) and key not in known]:
        raise CCEError(f"{name} has weights that {architecture.family.name} has no place for: {some_of(unknown)}.")
    return {ours: as_linear(ldm[key], architecture.shapes[ours]) for ours, key in names.items() if key in ldm}


def _from_single_file(path: Path, choice: str, tokenizer: Any) -> Checkpoint:
    file = read_tensor_file(path)
    ldm = ldm_tensors(file.tensors)
    record = file.record()
    derived = architecture_of(file.name, ldm)
    is_v = predicts_v(path, file, ldm, derived.family)
    if is_v and derived.family == SD2:
        derived.unet["sample_size"] = SD2_V_SAMPLE_SIZE
    architecture = Architecture(**record["architecture"]) if "architecture" in record else derived
    weights = weights_from_ldm(file.name, ldm, architecture)
    other = {ours: ldm[ema_name(key)] for ours, key in ldm_names(architecture).items() if ema_name(key) in ldm}
    if other and choice == "ema":
        weights, other = weights | other, {name: weights[name] for name in other}
    elif other and choice == "auto":
        log.warning("%s has EMA and plain weights. Using the plain ones, as the hosts do; see --weights.", file.name)
    if "tokenizer" in record:
        tokenizer = Vocabulary(**record["tokenizer"]).tokenizer()
    elif architecture.text_encoder["vocab_size"] < CLIP_VOCABULARY_SIZE:
        raise CCEError(f"{file.name} has a vocabulary of its own but no tokenizer. Use its diffusers folder.")
    markers = {
        "prediction_type": "v_prediction" if is_v else "epsilon",
        "rescale_betas_zero_snr": "ztsnr" in ldm,
    }
    schedule = Schedule.from_config(SD_SCHEDULE | markers)
    if "schedule" in record:
        schedule = replace(schedule, alphas=torch.tensor(record["schedule"]["alphas"]))
    return Checkpoint(file.name, architecture, weights, tokenizer or clip_tokenizer(), schedule, {}, other)


def save_single_file(
    checkpoint: Checkpoint,
    path: Path,
    dtype: torch.dtype | None,
    record: dict[str, Any],
    overwrite: bool,
    progress: Progress = silent,
) -> None:
    """Under LDM names. The header holds what weights cannot tell, so that CCE reads any model back exactly."""
    architecture = checkpoint.architecture
    lazy = as_stored(to_ldm(checkpoint.weights, architecture), architecture.family)
    tensors = {}
    for name, weight in lazy.items():
        tensor = weight.read()
        tensors[name] = tensor.to(dtype or tensor.dtype, copy=True)
        progress(Update("Merging", len(tensors), len(lazy)))
    if checkpoint.schedule.predicts_v:
        tensors["v_pred"] = torch.zeros(0)
    if checkpoint.schedule.alphas[-1] < 1e-6:
        tensors["ztsnr"] = torch.zeros(0)
    configs = {network: getattr(architecture, network) for network in architecture.networks}
    record = record | {
        "architecture": {
            network: {k: v for k, v in config.items() if k[0] != "_"} for network, config in configs.items()
        }
        | {"padding": architecture.padding},
        "schedule": {"alphas": checkpoint.schedule.alphas.tolist()},
    }
    if checkpoint.tokenizer.vocab_size != CLIP_VOCABULARY_SIZE:
        record["tokenizer"] = asdict(Vocabulary.of(checkpoint.tokenizer))
    write_tensor_file(path, tensors, "checkpoint", record, overwrite)


def unet_edits(base: Checkpoint, edited: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
    """The old and new values of the changed weights that may be held in a reduced precision."""
    for name, new in edited.weights.items():
        if name.startswith(base.architecture.reduced) and new is not base.weights[name]:
            yield base.weights[name].read(), new.read()
