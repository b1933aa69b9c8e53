"""The host's folders, its GPU and its lists."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from modules import call_queue, devices, paths, processing, sd_hijack, sd_models, shared

from cce_engine import lab
from cce_engine.api.judge_names import JUDGES
from cce_engine.files.host_folders import Listing, weights_in

from .job import device_options

IS_FORGE = find_spec("modules_forge") is not None


def checkpoints_folder() -> Path:
    return Path(shared.cmd_opts.ckpt_dir or sd_models.model_path)


def embeddings_folder() -> Path:
    return Path(shared.cmd_opts.embeddings_dir)


def results_folder() -> Path:
    return Path(paths.data_path, "outputs", "cce")


def erasures_folder() -> Path:
    return Path(paths.models_path, "erasures")


def face_folder() -> Path:
    return Path(paths.models_path, "dlib")


def _checkpoints() -> Listing:
    return {info.name: Path(info.filename) for info in sd_models.checkpoints_list.values()}


def models() -> Listing:
    return _checkpoints() | {"lab": lab.MODEL}


def erasures() -> Listing:
    loras = Path(getattr(shared.cmd_opts, "lora_dir", None) or Path(paths.models_path, "Lora"))
    found = weights_in([erasures_folder()]) | {lab.DEMO_ERASURE: lab.BUNDLED[lab.DEMO_ERASURE]}
    return found | {f"checkpoints/{name}": path for name, path in _checkpoints().items()} | weights_in([loras], "Lora/")


def judges() -> Listing:
    """The built-in ones by name, and image classifiers' folders."""
    return {name: Path(name) for name in JUDGES} | weights_in([Path(paths.models_path, "judges")], "judges/")


def device() -> dict[str, str]:
    """Both hosts boil their flags, such as --use-cpu, --device-id and --no-half, down to these two values."""
    return device_options(devices.device, devices.dtype_inference)


def refresh_checkpoints() -> None:
    sd_models.list_models()


@contextmanager
def device_lent() -> Iterator[None]:
    """Waits for the host's own jobs, keeps new ones waiting, and takes its model off the GPU meanwhile."""
    with call_queue.queue_lock:
        loaded = sd_models.model_data.sd_model
        if loaded is not None:
            sd_models.unload_model_weights()
        try:
            yield
        finally:
            if loaded is not None and not IS_FORGE:  # Forge fetches its model back by itself
                sd_models.send_model_to_device(loaded)


def reload_embeddings() -> None:
    if IS_FORGE:  # its own refresh updates only the list that it shows
        for name, engine in vars(sd_models.model_data.sd_model or shared).items():
            if name.startswith("text_processing_engine") and hasattr(engine, "embeddings"):
                engine.embeddings.load_textual_inversion_embeddings()
    elif sd_models.model_data.sd_model is not None:
        sd_hijack.model_hijack.embedding_db.load_textual_inversion_embeddings(force_reload=True)
    # A prompt that was run before the file existed would otherwise come from the cache, without the embedding.
    kept = processing.StableDiffusionProcessingTxt2Img
    for cache in (kept.cached_c, kept.cached_uc, kept.cached_hr_c, kept.cached_hr_uc):
        cache[0] = None
