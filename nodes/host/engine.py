"""Running the engine inside a node: outside inference mode, with progress and Cancel, and leaving no memory behind."""

import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from ...cce_engine.errors import CCEError, first_line
from ...cce_engine.progress import Progress, Update

PREVIEW_SIDE = 512


def engine_node(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def wrapped(*arguments: Any, **inputs: Any) -> Any:
        import torch

        from ...cce_engine.devices import release_memory

        _require_diffusers()
        try:
            with torch.inference_mode(False), torch.no_grad():
                return run(*arguments, **inputs)
        except BaseException as error:  # Cancel is not an Exception in newer hosts
            traceback.clear_frames(error.__traceback__)  # these would keep the private copy of the model alive
            raise
        finally:
            release_memory()

    return wrapped


def _require_diffusers() -> None:
    try:
        from diffusers import AutoencoderKL, UNet2DConditionModel  # noqa: F401
    except Exception as error:  # diffusers wraps a failed import in RuntimeError
        requirements = Path(__file__).parents[2] / "requirements.txt"
        raise CCEError(
            f"This node needs diffusers, which is missing or broken ({first_line(error)}). "
            f"With ComfyUI's Python, run: python -m pip install -U diffusers -r {requirements}"
        ) from error


def host_progress(previews: bool = True) -> Progress:
    from comfy.model_management import throw_exception_if_processing_interrupted
    from comfy.utils import ProgressBar

    from ...cce_engine.pictures import to_pil

    bars: dict[str, Any] = {}

    def report(update: Update) -> None:
        throw_exception_if_processing_interrupted()  # the bar looks only when it redraws
        if update.phase not in bars:
            bars[update.phase] = ProgressBar(update.total)
        preview = None if update.preview is None or not previews else ("JPEG", to_pil(update.preview), PREVIEW_SIDE)
        bars[update.phase].update_absolute(update.done, update.total, preview)

    return report
