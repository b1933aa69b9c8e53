"""What users give as a model, an erasure or pictures: a path, a Hub id, one of the lab's files, or a live object."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeGuard

from torch import Tensor, nn

from ..core.errors import CCEError
from ..core.progress import Progress, silent
from ..files.paths import PathLike
from ..lab import bundled
from ..weights import live
from ..weights.checkpoint import Checkpoint, open_checkpoint
from ..weights.erasures import Erasure, erasure_in, read_erasure
from ..weights.folders import display_name


class DiffusersPipeline(Protocol):
    @property
    def components(self) -> dict[str, Any]: ...


Model = PathLike | DiffusersPipeline
Erased = Model | nn.Module | Mapping[str, Tensor]


def resolve(source: PathLike) -> PathLike:
    return bundled(source) or source


def name_of(source: PathLike) -> str:
    return str(source) if bundled(source) else display_name(source)


def is_path(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike)


def require_files(verb: str, *sources: Erased | None) -> None:
    """Only a verb that borrows a user's modules may run them."""
    for source in (source for source in sources if not (source is None or is_path(source))):
        raise CCEError(f"{verb} takes paths and Hub ids, not a {type(source).__name__}. Save it, and give its path.")


def open_model(source: Model, weights: str = "auto") -> Checkpoint:
    if is_path(source):
        return replace(open_checkpoint(resolve(source), weights), name=name_of(source))
    if not live.is_pipeline(source):
        raise CCEError(f"A model is a path, a Hub id or a whole diffusers pipeline, not a {type(source).__name__}.")
    return live.live_checkpoint(source)


def open_erasure(source: Erased, base: Checkpoint, weights: str = "auto", progress: Progress = silent) -> Erasure:
    if isinstance(source, nn.Module) or live.is_pipeline(source):
        return live.live_erasure(source, base, progress)
    live.require_plain(base)
    if isinstance(source, Mapping):
        return erasure_in(live.state_dict_file(source), base, weights, progress)
    if not is_path(source):
        raise CCEError(
            f"An erasure is a path, a Hub id, a pipeline, a UNet or a state dict, not a {type(source).__name__}."
        )
    return replace(read_erasure(resolve(source), base, weights, progress), name=name_of(source))
