"""Guards by their public names."""

from dataclasses import replace

from ..core.choices import GUARDS
from ..core.errors import CCEError, require_choice
from ..defences.defence import Defence, Guard
from ..defences.negative_prompt import NegativePrompt
from ..defences.safe_latent_diffusion import SLD_PRESETS, SafeLatentDiffusion
from ..defences.safree import Safree


def make_guard(name: str, concept: str, **sld_values: float) -> Guard:
    """`sld_values` replace numbers of an SLD preset."""
    require_choice("guard", name, GUARDS)
    if name in SLD_PRESETS:
        return replace(SafeLatentDiffusion(concept, *SLD_PRESETS[name]), **sld_values)  # type: ignore[arg-type]
    if sld_values:
        raise CCEError(f"SLD's settings have no effect on the guard {name!r}.")
    return NegativePrompt(concept) if name == "np" else Safree(concept, name == "safree-artist")


def resolve_guard(guard: Defence | str | None, concept: str | None) -> Defence | None:
    if guard is None or isinstance(guard, Defence):
        return guard
    if not isinstance(guard, str):
        raise CCEError(f"A guard is a name or an instance of a subclass of cce_engine.Defence, not {guard!r}.")
    if not concept:
        raise CCEError(f"The guard {guard} needs the concept that it is to keep out. Name it in --concept.")
    return make_guard(guard, concept)
