"""The erasers by name, with their published settings for SD 1.x and measured ones for the lab model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..backbones.backbone import Model
from ..core.choices import ERASURE_METHODS, MAX_SEED
from ..core.concepts import Concept
from ..core.errors import CCEError, require_choice, require_range
from ..core.progress import Progress
from ..files.examples import Examples
from ..files.tensors import LazyTensor, write_tensor_file
from ..sampling.pipeline import Sampling
from ..weights.changes import changes_between
from ..weights.families import SDXL
from .ac import erase_ac
from .esd import erase_esd
from .fmn import erase_fmn
from .job import Job, Tuning
from .sa import erase_sa
from .tuning import is_cross_attention, is_unconditional
from .uce import erase_uce, guide_of


@dataclass(frozen=True)
class Method:
    erase: Callable[[Job], dict[str, Tensor]]
    published: Tuning
    lab: Tuning
    takes: tuple[str, ...] = ()  # of replacement, preserve and images
    sdxl: Tuning | None = None  # where its authors published other numbers for SDXL

    def usual_for(self, model: Model) -> Tuning:
        if model.is_lab:
            return self.lab
        return (model.checkpoint.architecture.family == SDXL and self.sdxl) or self.published


ESD, AC = Tuning(1000, 1e-5, 1), Tuning(100, 1.6e-5, 8, 1000)
METHODS = {
    "esd-x": Method(
        partial(erase_esd, is_trained=is_cross_attention), ESD, Tuning(100, 3e-4, 16), sdxl=Tuning(200, 2e-4, 1)
    ),
    "esd-u": Method(
        partial(erase_esd, is_trained=is_unconditional), ESD, Tuning(150, 6e-4, 16), sdxl=Tuning(200, 1e-5, 1)
    ),
    "uce": Method(erase_uce, Tuning(), Tuning(), ("replacement", "preserve")),
    "sa": Method(erase_sa, Tuning(50_000, 4e-5, 4, 1000), Tuning(150, 3e-4, 16, 32), ("replacement", "preserve")),
    "fmn": Method(erase_fmn, Tuning(35, 2e-6, 1, 8), Tuning(35, 2e-3, 16, 16), ("images",)),
    "ac": Method(partial(erase_ac, model_based=True), AC, Tuning(100, 3e-4, 16, 54), ("replacement",)),
    "ac-noise": Method(partial(erase_ac, model_based=False), AC, Tuning(100, 4e-4, 16, 54), ("replacement",)),
}


@dataclass(frozen=True)
class Eraser:
    """A method and the user's changes to it, checked before any model loads. None leaves a choice to the method."""

    method: str
    steps: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    pictures: int | None = None
    replacement: str | None = None
    preserve: Sequence[str] = ()
    sampling_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("method", self.method, ERASURE_METHODS)
        require_range("The seed", self.seed, 0, MAX_SEED)
        self._tuning(METHODS[self.method].published)
        for name in ("replacement", "preserve"):
            self.require_use(name, getattr(self, name))

    def require_use(self, name: str, value: Any) -> None:
        if value and name not in METHODS[self.method].takes:
            raise CCEError(f"The method {self.method} has no use for {name}.")

    def _tuning(self, usual: Tuning) -> Tuning:
        return usual.changed(self.method, **{name: getattr(self, name) for name in asdict(usual)})

    def smallest(self) -> dict[str, Any]:
        """Changes that make a run as short as it can be, at a rate that still moves the weights."""
        least = {"steps": 2, "learning_rate": 1e-3, "batch_size": 1, "pictures": 1}
        return {name: value for name, value in least.items() if getattr(METHODS[self.method].published, name)}

    def run(self, model: Model, concept: Concept, progress: Progress, examples: Examples | None = None) -> "Patch":
        self.require_use("images", examples)
        tuning, sampling = self._tuning(METHODS[self.method].usual_for(model)), Sampling.of(model, self.sampling_steps)
        job = Job(model, concept, tuning, sampling, self.seed, progress, self.replacement, self.preserve, examples)
        tensors = METHODS[self.method].erase(job)
        if not changes_between(
            model.checkpoint.weights, {f"unet.{name}": LazyTensor.of(new) for name, new in tensors.items()}
        ):
            raise CCEError(
                "The eraser changed no weight beyond rounding. Give it more steps or a higher learning rate."
            )
        settings = (
            asdict(self)
            | {name: value or None for name, value in asdict(tuning).items()}
            | {"sampling_steps": sampling.steps}
        )
        if "replacement" in METHODS[self.method].takes:
            settings["replacement"] = guide_of(job) if self.method == "uce" else job.stand_in.name
        record = {"model_fingerprint": model.fingerprint, "model": {"name": model.checkpoint.name}}
        return Patch(tensors, record | {"concept": asdict(concept), "settings": settings})


@dataclass(frozen=True)
class Patch:
    tensors: dict[str, Tensor]  # replacement values, under diffusers' UNet names
    record: dict[str, Any]

    def save(self, path: Path, overwrite: bool = False) -> None:
        write_tensor_file(path, self.tensors, "erasure", self.record, overwrite)
