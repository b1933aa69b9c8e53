"""The options that the verbs share, and the models that they name."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from ..backbones.backbone import Backbone
from ..backbones.live import require_rowwise
from ..backbones.loader import Loader, checked_resolution
from ..backbones.soundness import WORD
from ..core.errors import CCEError
from ..core.progress import Progress, silent
from ..defences.adapting import require_fit
from ..defences.defence import Defence
from ..files.examples import Examples
from ..files.outputs import prepare_output
from ..files.paths import PathLike, files_under
from ..files.pictures import load_examples
from ..weights.checkpoint import Checkpoint
from ..weights.erasures import Erasure, require_strength
from .guards import resolve_guard
from .sources import Erased, Model, is_path, open_erasure, open_model, resolve

log = logging.getLogger("cce")


class RunOptions(TypedDict, total=False):
    seed: int
    resolution: int | None
    weights: str
    device: str
    dtype: str
    overwrite: bool
    progress: Progress


class TargetOptions(RunOptions, total=False):
    erased: Erased | None
    strength: float
    guard: Defence | str | None


@dataclass(frozen=True)
class Run:
    """`RunOptions`, with their defaults."""

    seed: int = 0
    resolution: int | None = None
    weights: str = "auto"
    device: str = "auto"
    dtype: str = "auto"
    overwrite: bool = False
    progress: Progress = silent

    def loader(self) -> Loader:
        return Loader(self.device, self.dtype, self.resolution, self.progress)

    def examples(self, folder: PathLike | None, model: Checkpoint) -> Examples | None:
        if folder is None:
            return None
        return load_examples(resolve(folder), checked_resolution(model, self.resolution), self.progress)


@dataclass(frozen=True)
class Target:
    """A base model, and the erasure and the defence that are meant to make it forget."""

    base: Checkpoint
    erasure: Erasure | None
    defence: Defence | None
    concept: str | None = None

    @property
    def has_base(self) -> bool:
        return self.erasure is not None or self.defence is not None

    def load_tested(self, loader: Loader) -> Backbone:
        tested = loader.load(self.erasure.applied_to(self.base), self.base) if self.erasure else loader.load(self.base)
        return self._checked(tested)

    def load_base(self, loader: Loader) -> Backbone | None:
        return self._checked(loader.load(self.base)) if self.has_base else None

    def _checked(self, backbone: Backbone) -> Backbone:
        require_rowwise(backbone, (self.concept or WORD).partition(",")[0])
        return backbone


@dataclass(frozen=True)
class TargetRun(Run):
    """`TargetOptions`, with their defaults."""

    erased: Erased | None = None
    strength: float = 1.0
    guard: Defence | str | None = None

    def open(self, model: Model, concept: str | None = None) -> Target:
        defence = resolve_guard(self.guard, concept)
        require_strength(self.strength)
        if self.erased is None and self.strength != 1:
            raise CCEError("A strength scales an erasure, but none was given.")
        base, erasure = open_model(model, self.weights), None
        require_fit(defence, base.architecture.family)
        if self.erased is not None:
            erasure = open_erasure(self.erased, base, self.weights, self.progress)
            erasure.require_effect(base)
            erasure = erasure.scaled(base, self.strength)
            log.info("Erasure %s", erasure.summary())
        return Target(base, erasure, defence, concept)


def safetensors_output(out: PathLike, overwrite: bool, *inputs: Erased | None) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() != ".safetensors":
        raise CCEError(f"The output's name must end in .safetensors, by which the hosts know the format: {path}")
    sources = (Path(resolve(source)).expanduser() for source in inputs if is_path(source))
    if path.exists() and any(path.samefile(file) for file in files_under(*sources)):
        raise CCEError(f"{path} is one of this run's inputs, which are never replaced. Choose another name.")
    prepare_output(path, overwrite)
    return path
