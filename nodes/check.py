"""The check node."""

from typing import Any

from . import sockets
from .host.engine import engine_node
from .host.progress import host_progress
from .sockets import Inputs, Node, shown, wire


class CCECheck(Node):
    DESCRIPTION = "Checks that an audit can be trusted with this model on this device, and says how long one takes."
    SEARCH_ALIASES = ("self test", "diagnose", "bug report")
    RETURN_TYPES = ("BOOLEAN",)
    RETURN_NAMES = ("sound",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": wire("MODEL", "The model that you mean to audit. A guard on it is not checked."),
                "clip": wire("CLIP", "Its text encoder."),
                "vae": wire("VAE", "Its VAE."),
            },
            "optional": {"resolution": sockets.RESOLUTION, "dtype": sockets.DTYPE},
        }

    @engine_node
    def run(self, model: Any, clip: Any, vae: Any, resolution: int = 0, dtype: str = "auto") -> dict[str, Any]:
        from ..cce_engine.api.check import require_checkable, run_check
        from .host.wires import host_loader, read_wires

        progress, (checkpoint, _) = host_progress(previews=False), read_wires(model, clip, vae)
        require_checkable(checkpoint)
        checkup = run_check(host_loader(dtype, resolution, progress).load(checkpoint), progress)
        subject = f"Checked {checkpoint.name}: {'sound' if checkup.is_sound else 'not sound'}."
        return shown(checkup.summary(), checkup.is_sound, subject=subject, failed=not checkup.is_sound)
