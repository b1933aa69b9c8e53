"""Finding weights: paths, Hub ids, and the networks inside a diffusers folder."""

import glob
import json
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from ..core.errors import CCEError, first_line, some_of
from ..files.host_folders import LORA_FILES
from ..files.paths import PathLike
from ..files.reading import read_json
from ..files.tensors import TensorFile, read_tensor_file
from .architecture import NETWORKS, weight_name
from .families import FAMILY_BY_INPUT_CHANNELS, FLUX, unsupported
from .flux import PIPELINE, transformer_class
from .ldm import COMPILED

# In order of preference. Stable Diffusion's repositories hold several copies of each network.
ENDINGS = (".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json", ".fp16.safetensors", ".fp16.bin")
WEIGHT_FILES = (
    *(stem + ending for ending in ENDINGS for stem in ("diffusion_pytorch_model", "model", "pytorch_model")),
    *LORA_FILES,
    "eraser_weights.pt",  # Receler's
)
WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
OLD_VAE_ATTENTION = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}
FOLDERS = {network: network for network in NETWORKS} | {FLUX.denoiser: "unet"}  # with the engine's names
NOT_WEIGHTS = ("position_ids", "encoder.embed_tokens.weight")  # the second repeats T5's shared.weight
PEFT_CONFIG = "adapter_config.json"
LORA_CONFIG = "lora_adapter_metadata"  # diffusers' header entry for PEFT's config, where we put PEFT_CONFIG too


def locate(source: PathLike) -> Path:
    """A local path for a path, or for a Hub id with an optional folder or file (`owner/name/file.pt`)."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if not is_hub_id(source) or Path(path.parts[0]).exists():
        raise CCEError(f"{source} does not exist.")
    owner, name, *inside = str(source).split("/")
    try:
        return _download(f"{owner}/{name}", PurePosixPath(*inside))
    except CCEError:
        raise
    except Exception as error:  # the client's errors share no base class across its versions
        raise CCEError(
            f"{source} is no local path, and the Hugging Face Hub did not give it: {first_line(error)}"
        ) from None


def is_hub_id(source: PathLike) -> bool:
    """By its form alone."""
    found = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(/\w[^/\\]*)*", source)
    return bool(found and not found[1].endswith(WEIGHT_SUFFIXES))


def _hub_files(repository: str) -> list[PurePosixPath]:
    """With no answer from the Hub, those in its cache."""
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        return [PurePosixPath(name) for name in list_repo_files(repository)]
    except Exception as error:
        try:
            root = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
        except OSError:
            raise error from None
        return [PurePosixPath(path.relative_to(root).as_posix()) for path in root.rglob("*") if path.is_file()]


def _download(repository: str, inside: PurePosixPath) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(*wanted: PurePosixPath) -> Path:
        return Path(snapshot_download(repository, allow_patterns=[glob.escape(str(file)) for file in wanted]))

    files = [file for file in _hub_files(repository) if file.is_relative_to(inside.parent)]
    if inside in files:  # the files beside it may give a LoRA's scale or a model's prediction type
        return fetch(inside, inside.with_name(PEFT_CONFIG), inside.with_suffix(".yaml")) / inside
    folders = [inside / part for part in FOLDERS if any(file.parent == inside / part for file in files)]
    copies = [[folder / name for name in WEIGHT_FILES if folder / name in files] for folder in folders or [inside]]
    chosen = [found[0] for found in copies if found]
    if not chosen:
        ids = some_of((f"{repository}/{file}" for file in files if file.suffix in WEIGHT_SUFFIXES), 8)
        advice = f"Name a file: {ids}." if ids else "It has no other weights either."
        raise CCEError(f"{repository / inside} holds no weights that diffusers or transformers saved. {advice}")
    small = [file for file in files if file.suffix in (".json", ".txt") and file.is_relative_to(inside)]
    if small:
        require_supported_pipeline(fetch(*small) / inside, str(repository / inside))  # before gigabytes are fetched
    root = fetch(*chosen)
    if shards := [file.with_name(path.name) for file in chosen if file in small for path in _shards(root / file)]:
        fetch(*shards)
    return root / inside


def require_supported_pipeline(folder: Path, name: str) -> None:
    """By its configs alone."""
    if (folder / FLUX.denoiser).is_dir():
        if (kind := _config_or_empty(folder / "model_index.json").get("_class_name")) != PIPELINE:
            raise unsupported(name, kind or "a diffusion transformer")
        transformer_class()
        for part in FOLDERS:
            if quantised := _config_or_empty(folder / part / "config.json").get("quantization_config"):
                method = quantised.get("quant_method", "a library")
                raise CCEError(f"The {part} of {name} is quantised by {method}, which CCE cannot train through.")
    unet = _config_or_empty(folder / "unet" / "config.json")
    if family := FAMILY_BY_INPUT_CHANNELS.get(unet.get("in_channels", 0)):
        raise unsupported(name, family)
    if "sigma_data" in _config_or_empty(folder / "scheduler" / "scheduler_config.json"):
        raise unsupported(name, "a model with an EDM noise schedule")


def _config_or_empty(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _shards(file: Path) -> list[Path]:
    if file.suffix != ".json":
        return [file]
    return [file.with_name(Path(name).name) for name in sorted(set(read_json(file).get("weight_map", {}).values()))]


def _read_file(path: Path) -> TensorFile:
    file = read_tensor_file(path)
    if path.stem != "adapter_model" or LORA_CONFIG in file.metadata:
        return file
    config = _config_or_empty(path.with_name(PEFT_CONFIG))
    return replace(file, metadata=file.metadata | {LORA_CONFIG: json.dumps(config)})


def read_network(folder: Path) -> TensorFile:
    file = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if file is None:
        raise CCEError(f"{folder} holds no weights that diffusers or transformers saved. Name the file itself.")
    if file.name in LORA_FILES:
        return replace(_read_file(file), name=folder.name)
    tensors = {name: tensor for shard in _shards(file) for name, tensor in read_tensor_file(shard).tensors.items()}
    return TensorFile(folder.name, "folder", tensors)


def read_pipeline(folder: Path) -> TensorFile:
    """The weights of whichever networks the folder has, under the engine's names."""
    tensors = {}
    lora_config: dict[str, Any] = {}
    for part in (part for part in FOLDERS if (folder / part).is_dir()):
        network, file = FOLDERS[part], read_network(folder / part)
        lora_config |= {f"{network}.{setting}": value for setting, value in read_lora_config(file).items()}
        for key, tensor in file.tensors.items():
            for old, new in OLD_VAE_ATTENTION.items():
                key = key.replace(old, new)
            if not key.endswith(NOT_WEIGHTS):
                tensors[weight_name(network, key.replace(COMPILED, ""))] = tensor
    metadata = {LORA_CONFIG: json.dumps(lora_config)} if lora_config else {}
    return TensorFile(folder.resolve().name, "pipeline folder", tensors, metadata)


def read_lora_config(file: TensorFile) -> dict[str, Any]:
    try:
        return dict(json.loads(file.metadata.get(LORA_CONFIG, "{}")))
    except (ValueError, TypeError):
        raise CCEError(f"The {LORA_CONFIG} in the header of {file.name} is damaged.") from None


def is_pipeline(path: Path) -> bool:
    return any((path / part).is_dir() for part in ("unet", FLUX.denoiser, "text_encoder"))


def read_weights(path: Path) -> TensorFile:
    if not path.is_dir():
        return _read_file(path)
    return read_pipeline(path) if is_pipeline(path) else read_network(path)


def display_name(source: PathLike) -> str:
    """A name for reports and headers that gives away none of the user's folders."""
    path = Path(source).expanduser()
    return path.absolute().name if path.exists() else str(source)
