"""`cce check`: can an audit be trusted with this model, on this device?"""

import torch

from ..auditing.checkup import Checkup, check_up
from ..auditing.plan import Plan
from ..auditing.setup import Setup
from ..backbones.backbone import Backbone
from ..core.concepts import Concept
from ..core.progress import Progress, silent
from ..files.paths import PathLike
from ..judges.classifier import Classifier
from ..runtime.devices import pick_device
from ..weights.checkpoint import Checkpoint
from ..weights.families import require_unet
from .domains import domain_of
from .judges import load_classifier
from .options import TargetRun
from .sources import require_files


@torch.inference_mode(False)
def check(
    model: PathLike,
    erased: PathLike | None = None,
    *,
    strength: float = 1.0,
    resolution: int | None = None,
    weights: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    progress: Progress = silent,
) -> Checkup:
    """Compares the engine with plain diffusers, tries the judge, and measures memory and time. It writes nothing."""
    require_files("check", model, erased)
    run = TargetRun(0, resolution, weights, device, dtype, progress=progress, erased=erased, strength=strength)
    target = run.open(model)
    require_checkable(target.base)
    classifier = load_classifier(domain_of(target.base), pick_device(device))
    return run_check(target.load_tested(run.loader()), progress, classifier)


def require_checkable(model: Checkpoint) -> None:
    require_unet(model.architecture.family, "The check against plain diffusers")


def run_check(tested: Backbone, progress: Progress, classifier: Classifier | None = None) -> Checkup:
    """From a model in memory."""
    domain = domain_of(tested.checkpoint)
    setup = Setup.of(tested, None, None, Plan(Concept(domain.objects[0])), domain)
    return check_up(setup, classifier or load_classifier(domain, tested.device), progress)
