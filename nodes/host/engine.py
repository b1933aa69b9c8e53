"""Running the engine inside a node: outside inference mode, and leaving no memory behind."""

import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from ...cce_engine.core.errors import CCEError, first_line


def engine_node(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def wrapped(*arguments: Any, **inputs: Any) -> Any:
        import torch

        from ...cce_engine.runtime.devices import is_out_of_memory, release_memory

        _require_diffusers()
        try:
            with torch.inference_mode(False), torch.no_grad():
                return run(*arguments, **inputs)
        except BaseException as error:  # Cancel is not an Exception in newer hosts
            traceback.clear_frames(error.__traceback__)  # these would keep the private copy of the model alive
            if is_out_of_memory(error):
                raise CCEError("Out of memory. Lower the resolution or free the device.") from error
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
