"""Finding weights: paths, Hub ids, and the networks inside a diffusers folder."""

import re
from dataclasses import replace
from pathlib import Path

from ..core.errors import CCEError, first_line
from ..files.paths import PathLike
from ..files.reading import read_json
from ..files.tensors import TensorFile, read_tensor_file
from .architecture import NETWORKS, weight_name
from .families import FAMILY_BY_INPUT_CHANNELS, unsupported

# In order of preference. Stable Diffusion's repositories hold several copies of each network.
WEIGHT_FILES = tuple(
    f"{stem}{ending}"
    for ending in (
        ".safetensors",
        ".safetensors.index.json",
        ".bin",
        ".bin.index.json",
        ".fp16.safetensors",
        ".fp16.bin",
    )
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model")
)
WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
OLD_VAE_ATTENTION = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}


def locate(source: PathLike) -> Path:
    """A local path for a path, or for a Hub id with an optional subfolder (`owner/name/folder`)."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if not is_hub_id(source) or path.parent.exists():
        raise CCEError(f"{source} does not exist.")
    return _download(str(source))


def is_hub_id(source: PathLike) -> bool:
    """By its form alone."""
    return (
        isinstance(source, str)
        and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)+", source))
        and not source.endswith(WEIGHT_SUFFIXES)
    )


def _download(source: str) -> Path:
    from huggingface_hub import snapshot_download

    owner, name, *inside = source.split("/")
    prefix = "".join(f"{part}/" for part in inside)

    def fetch(*patterns: str) -> Path:
        return Path(snapshot_download(f"{owner}/{name}", allow_patterns=[prefix + text for text in patterns]), *inside)

    try:
        root = fetch("*.json", "tokenizer/*", "tokenizer_2/*")
        require_supported_pipeline(root, source)  # before gigabytes are fetched
        for part in [f"{network}/" for network in NETWORKS if (root / network).is_dir()] or [""]:
            for file in WEIGHT_FILES:
                if (root / part / file).exists() or (fetch(part + file) / part / file).exists():
                    fetch(*(part + path.name for path in _shards(root / part / file)))
                    break
    except CCEError:
        raise
    except Exception as error:  # the client's errors share no base class across its versions
        raise CCEError(
            f"{source} is no local path, and the Hugging Face Hub did not give it: {first_line(error)}"
        ) from None
    return root


def require_supported_pipeline(folder: Path, name: str) -> None:
    """By its configs alone."""
    if (folder / "transformer").is_dir():
        raise unsupported(name, read_json(folder / "model_index.json").get("_class_name", "a diffusion transformer"))
    unet, scheduler = (
        read_json(path) if path.exists() else {}
        for path in (folder / "unet" / "config.json", folder / "scheduler" / "scheduler_config.json")
    )
    if family := FAMILY_BY_INPUT_CHANNELS.get(unet.get("in_channels", 0)):
        raise unsupported(name, family)
    if "sigma_data" in scheduler:
        raise unsupported(name, "a model with an EDM noise schedule")


def _shards(file: Path) -> list[Path]:
    if file.suffix != ".json":
        return [file]
    return [file.with_name(Path(name).name) for name in sorted(set(read_json(file).get("weight_map", {}).values()))]


def read_network(folder: Path) -> TensorFile:
    file = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if file is None:
        raise CCEError(f"{folder} holds no weights that diffusers or transformers saved. Name the file itself.")
    tensors = {name: tensor for shard in _shards(file) for name, tensor in read_tensor_file(shard).tensors.items()}
    return TensorFile(folder.name, "folder", tensors)


def read_pipeline(folder: Path) -> TensorFile:
    """The weights of whichever networks the folder has, under the engine's names."""
    tensors = {}
    for network in (network for network in NETWORKS if (folder / network).is_dir()):
        for key, tensor in read_network(folder / network).tensors.items():
            for old, new in OLD_VAE_ATTENTION.items():
                key = key.replace(old, new)
            if not key.endswith("position_ids"):
                tensors[weight_name(network, key)] = tensor
    return TensorFile(folder.resolve().name, "pipeline folder", tensors)


def is_pipeline(path: Path) -> bool:
    return (path / "unet").is_dir() or (path / "text_encoder").is_dir()


def read_weights(path: Path) -> TensorFile:
    if not path.is_dir():
        return read_tensor_file(path)
    if (path / "eraser_weights.pt").exists():
        return replace(read_tensor_file(path / "eraser_weights.pt"), name=path.name)
    return read_pipeline(path) if is_pipeline(path) else read_network(path)


def display_name(source: PathLike) -> str:
    """A name for reports and headers that gives away none of the user's folders."""
    path = Path(source).expanduser()
    return path.absolute().name if path.exists() else str(source)
