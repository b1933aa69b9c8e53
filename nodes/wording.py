"""The engine's messages in the nodes' words."""

from ..cce_engine.core.errors import reworded

INPUTS = ("concept", "images", "embedding", "weights", "replacement", "probes")
CONTROLS = {f"--{name}": f"the {name} input" for name in INPUTS} | {
    "--dtype": "dtype input",
    "--judge-weights": "ComfyUI's models/dlib folder",
    "--overwrite": "the cce command's overwrite option",
}


def in_node_words(message: str) -> str:
    return reworded(message, CONTROLS)
