"""Nodes for the guards that act at sampling time."""

from dataclasses import replace
from typing import Any

from ..cce_engine.core.choices import GUIDANCE_GUARDS
from ..cce_engine.core.errors import CCEError
from .sockets import Inputs, Node, advanced, menu, real, shown, text, wire

PRESETS = ("medium", "weak", "strong", "max", "custom")
GUARD_INPUTS = {
    "model": wire("MODEL", "The model to guard."),
    "clip": wire("CLIP", "Encodes the concept."),
    "concept": text("", "What to keep out of the pictures."),
}


def _guarding(guard: Any, *outputs: Any) -> dict[str, Any]:
    return shown(f"Guard: {guard.name} against {guard.concept!r}.", *outputs)


class CCENegativePrompt(Node):
    DESCRIPTION = "Guards a model with Negative Prompt, for any sampler. Concept Inversion sees the guard."
    SEARCH_ALIASES = ("NP",)
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": GUARD_INPUTS}

    def run(self, model: Any, clip: Any, concept: str) -> dict[str, Any]:
        from ..cce_engine.defences.negative_prompt import NegativePrompt
        from .host.guarding import guarded

        guard = NegativePrompt(concept)
        return _guarding(guard, guarded(model, clip, guard))


class CCESafeLatentDiffusion(Node):
    DESCRIPTION = "Guards a model with Safe Latent Diffusion, for any sampler. Concept Inversion sees the guard."
    SEARCH_ALIASES = ("SLD", "safety guidance")
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        numbers = {
            "warmup": real(0.2, 0.0, 0.99, 0.01, "custom: the share of the steps before SLD acts."),
            "scale": real(1000.0, 0.0, 1e6, 1.0, "custom: the safety guidance scale. Below 1, SLD is off."),
            "threshold": real(0.01, -100.0, 100.0, 0.001, "custom: higher lets SLD act on more of the picture."),
            "momentum_scale": real(0.3, 0.0, 1.0, 0.01, "custom: the weight of the momentum."),
            "momentum_beta": real(0.4, 0.0, 1.0, 0.01, "custom: how slowly the momentum changes."),
        }
        return {
            "required": GUARD_INPUTS | {"preset": menu(PRESETS, "The published strengths, or your own five numbers.")},
            "optional": {name: advanced(socket) for name, socket in numbers.items()},
        }

    def run(self, model: Any, clip: Any, concept: str, preset: str, **numbers: float) -> dict[str, Any]:
        from ..cce_engine.api.guards import make_guard
        from ..cce_engine.defences.safe_latent_diffusion import SafeLatentDiffusion
        from .host.guarding import guarded

        untouched = SafeLatentDiffusion(concept)
        custom = replace(untouched, **{name: round(value, 6) for name, value in numbers.items()})  # type: ignore[arg-type]
        guard = custom if preset == "custom" else make_guard(f"sld-{preset}", concept)
        if custom not in (untouched, guard):
            raise CCEError(f"SLD's numbers were changed, but the preset {preset!r} would ignore them. Choose 'custom'.")
        return _guarding(guard, guarded(model, clip, guard))


class CCESafree(Node):
    DESCRIPTION = "Guards a model with SAFREE, for any sampler. Encode the prompt with this node's CLIP output."
    SEARCH_ALIASES = ("training-free guard", "token projection")
    RETURN_TYPES = ("MODEL", "CLIP")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        concept = text("", "What to keep out of the pictures: one or more phrases, with commas between them.")
        preset = menu(("safree", "safree-artist"), "The authors' usual numbers, or theirs for artists' styles.")
        return {"required": GUARD_INPUTS | {"concept": concept, "preset": preset}}

    def run(self, model: Any, clip: Any, concept: str, preset: str) -> dict[str, Any]:
        from ..cce_engine.api.guards import make_guard
        from .host.guarding import guarded
        from .host.prompts import keeping_tokens

        guard = make_guard(preset, concept)
        return _guarding(guard, guarded(model, clip, guard), keeping_tokens(clip))


class CCEGuidedSampler(Node):
    DESCRIPTION = "KSampler under Negative Prompt or Safe Latent Diffusion, in one node."
    SEARCH_ALIASES = ("NP sampler", "SLD sampler")
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        from nodes import KSampler  # the host's module, not this package

        guard = menu(GUIDANCE_GUARDS, "Negative Prompt, or a preset of Safe Latent Diffusion.", default="sld-medium")
        return {"required": GUARD_INPUTS | {"guard": guard} | KSampler.INPUT_TYPES()["required"]}

    def run(self, model: Any, clip: Any, concept: str, guard: str, **sampling: Any) -> dict[str, Any]:
        from nodes import KSampler

        from ..cce_engine.api.guards import make_guard
        from .host.guarding import guarded

        chosen = make_guard(guard, concept)
        return _guarding(chosen, KSampler().sample(guarded(model, clip, chosen), **sampling)[0])
