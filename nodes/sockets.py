"""Short forms for declaring a node's inputs. Every one takes a tooltip."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..cce_engine.core.choices import DTYPES, MAX_RESOLUTION, MAX_SEED, WEIGHT_SETS
from ..cce_engine.core.errors import CCEError
from ..cce_engine.core.templates import KINDS
from ..cce_engine.files.paths import stamp
from .host.saving import SavedFiles
from .wording import in_node_words

Socket = tuple[Any, dict[str, Any]]
Inputs = dict[str, dict[str, Socket]]


class Node:
    CATEGORY = "CCE"
    FUNCTION = "execute"
    HAS_INTERMEDIATE_OUTPUT = True  # so that the host shows a node's summary again when its result is cached
    saved: SavedFiles

    def __init_subclass__(cls) -> None:
        cls.saved = SavedFiles()

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        """The host runs a node again when this changes: a file that it reads has changed, or one it saved is gone."""
        return f"{stamp(*cls.files_read(inputs))} {cls.saved.losses(inputs)}"

    @classmethod
    def files_read(cls, inputs: dict[str, Any]) -> list[Path | None]:
        return []

    def execute(self, **inputs: Any) -> dict[str, Any]:
        try:
            result = self.run(**inputs)  # type: ignore[attr-defined]
        except CCEError as error:
            error.args = (in_node_words(str(error)),)
            raise
        if files := result.pop("saved"):
            self.saved.add(inputs, files)
        return result


def wire(kind: str, tooltip: str) -> Socket:
    return kind, {"tooltip": tooltip}


def menu(choices: Iterable[str], tooltip: str, **options: Any) -> Socket:
    return list(choices), {"tooltip": tooltip, **options}


def text(default: str, tooltip: str, **options: Any) -> Socket:
    return "STRING", {"default": default, "tooltip": tooltip, **options}


def whole(default: int, low: int, high: int, tooltip: str, **options: Any) -> Socket:
    return "INT", {"default": default, "min": low, "max": high, "tooltip": tooltip, **options}


def real(default: float, low: float, high: float, step: float, tooltip: str, **options: Any) -> Socket:
    return "FLOAT", {"default": default, "min": low, "max": high, "step": step, "tooltip": tooltip, **options}


def advanced(socket: Socket) -> Socket:
    return socket[0], socket[1] | {"advanced": True}


def shown(summary: str, *outputs: Any, saved: Sequence[Path] = (), **panel: Any) -> dict[str, Any]:
    """A node's result, with what the front end shows on the node: the summary, unless `panel` has a `text`."""
    summary = in_node_words(summary)
    return {"ui": {"text": [summary], "cce": [{"text": summary} | panel]}, "result": outputs, "saved": saved}


def plain(text: str) -> str:
    """The engine would read the host's syntax as ordinary words, and so test something else."""
    if "embedding:" in text.lower():
        raise CCEError(f"{text[:60]!r} names an embedding, but only plain words work here.")
    return text


CONCEPT = text("", "The concept's name, as a prompt would say it.")
KIND = menu(KINDS, "What sort of concept it is. This picks the prompts.")
SEED = whole(0, 0, MAX_SEED, "The same seed repeats a run.", control_after_generate="fixed")
DTYPE = advanced(menu(DTYPES, "The precision of the UNet. auto: ComfyUI's choice, or finer if that is not sound."))
CAPTIONS = wire("CCE_CAPTIONS", "The pictures' captions, from Load Example Pictures.")
RESOLUTION = advanced(
    whole(0, 0, MAX_RESOLUTION, "The pictures' side in pixels. 0: the model's own.", step=8, least=16)
)
WEIGHTS = advanced(menu(WEIGHT_SETS, "Which set to use where a file has EMA and plain weights. auto: the edited one."))
