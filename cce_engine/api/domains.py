"""The one place where a lab model is recognised. From here on it is only data."""

from ..core.domain import GENERAL, Domain
from ..erasers.job import Hyperparameters
from ..erasers.methods import HARDENING, METHODS
from ..lab import is_lab_vocabulary
from ..lab.settings import DOMAIN, ERASERS
from ..weights.checkpoint import Checkpoint


def domain_of(model: Checkpoint) -> Domain:
    return DOMAIN if is_lab_vocabulary(model.tokenizer) else GENERAL


def usual_settings(method: str, model: Checkpoint) -> Hyperparameters:
    if domain_of(model) is DOMAIN:
        return ERASERS[method]
    return HARDENING if method == "harden" else METHODS[method].published_for(model.architecture.family)
