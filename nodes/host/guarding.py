"""Guards as patches on a MODEL, for any stock sampler. The maths is the engine's."""

from typing import Any

import comfy.sampler_helpers
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...cce_engine.core.errors import CCEError
from ...cce_engine.defences.adapting import require_fit
from ...cce_engine.defences.defence import Guard
from ...cce_engine.defences.hosted import HostedGuidance
from ..sockets import plain
from .defending import PromptedRun, step_at, wrap_model
from .native import HOST_FAMILIES
from .prompts import HostEncoder, plain_tokens

GUARD = "cce_guard"
CONTROL_KEYS = ("control", "control_apply_to_uncond")


def guarded(model: Any, clip: Any, guard: Guard) -> Any:
    if family := HOST_FAMILIES.get(type(model.model.model_config)):
        require_fit(guard, family)
    present = model.get_attachment(GUARD)
    if present not in (None, guard):
        raise CCEError(f"This model already has the guard {present.name} against {present.concept!r}. Use one guard.")
    concept, empty = (
        clip.encode_from_tokens_scheduled(plain_tokens(clip, plain(text))) for text in (guard.concept, "")
    )
    read = guard.reader(HostEncoder(clip))

    def sample(
        executor: Any, noise: Tensor, latent: Tensor, sampler: Any, sigmas: Tensor, *rest: Any, **options: Any
    ) -> Any:
        guider = executor.class_obj
        run = _HookedRun(guard, guider, sigmas, concept, empty)
        if guard.overrides("condition"):
            wrap_model(guider, GUARD, PromptedRun(guard, read, guider, sigmas).with_states)
        result = executor(noise, latent, sampler, sigmas, *rest, **options)
        if not run.has_acted and len(sigmas) > 1:
            raise CCEError("This sampler's guider skips the host's guidance hooks, so the guard never acted.")
        return result

    model = model.clone()
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, GUARD)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, GUARD, sample)
    model.set_attachments(GUARD, guard)
    return model


class _HookedRun:
    """Sets one sampling run up. The guider's conditionings and options are copies that last for this run only."""

    def __init__(self, guard: Guard, guider: Any, sigmas: Tensor, concept: Any, empty: Any) -> None:
        if set(guider.conds) != {"positive", "negative"}:
            raise CCEError(
                f"A guard needs a positive and a negative prompt, but this guider has {', '.join(guider.conds)}. "
                "Use KSampler or CFGGuider."
            )
        guard.require_effect(guider.cfg)
        self._guider, self._sigmas, self.has_acted = guider, sigmas, False
        self._run, negative = HostedGuidance(guard, len(sigmas) - 1), guider.conds["negative"]
        if not guard.negative_prompt:
            self._hook(cce_concept=concept)
        elif len(negative) == 1 and torch.equal(negative[0]["cross_attn"].cpu(), empty[0][0].cpu()):
            negative[0].update(concept[0][1], cross_attn=concept[0][0])
            self.has_acted = True
        else:
            self._hook(cce_concept=concept, cce_empty=empty)

    def _hook(self, **conditionings: Any) -> None:
        conds, options = self._guider.conds, self._guider.model_options
        control = {key: value for key, value in conds["negative"][0].items() if key in CONTROL_KEYS}
        for name, conditioning in conditionings.items():
            conds[name] = [entry | control for entry in comfy.sampler_helpers.convert_cond(conditioning)]
        options["sampler_post_cfg_function"] = [self._after_guidance, *options.get("sampler_post_cfg_function", [])]
        options["disable_cfg1_optimization"] = True  # or at cfg 1 the host would pass zeros for the negative

    def _after_guidance(self, call: dict[str, Any]) -> Tensor:
        x, sigma = call["input"], call["sigma"].view(-1, 1, 1, 1)

        def predict(text: str) -> Tensor:
            conds = [self._guider.conds["cce_concept" if text else "cce_empty"]]
            (denoised,) = comfy.samplers.calc_cond_batch(call["model"], conds, x, call["sigma"], call["model_options"])
            return (x - denoised) / sigma

        self.has_acted = True
        n, p = ((x - call[name]) / sigma for name in ("uncond_denoised", "cond_denoised"))
        step = step_at(self._sigmas, sigma)
        return call["denoised"] - sigma * self._run.correction(step, call["cond_scale"], n, p, predict)
