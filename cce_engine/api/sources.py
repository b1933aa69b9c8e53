"""What users name as a model, an erasure or pictures: a path, a Hub id, or one of the lab's files."""

from dataclasses import replace

from ..core.progress import Progress, silent
from ..files.paths import PathLike
from ..lab import bundled
from ..weights.checkpoint import Checkpoint, open_checkpoint
from ..weights.erasures import Erasure, read_erasure
from ..weights.folders import display_name


def resolve(source: PathLike) -> PathLike:
    return bundled(source) or source


def name_of(source: PathLike) -> str:
    return str(source) if bundled(source) else display_name(source)


def open_model(source: PathLike, weights: str = "auto") -> Checkpoint:
    return replace(open_checkpoint(resolve(source), weights), name=name_of(source))


def open_erasure(source: PathLike, base: Checkpoint, weights: str = "auto", progress: Progress = silent) -> Erasure:
    return replace(read_erasure(resolve(source), base, weights, progress), name=name_of(source))
