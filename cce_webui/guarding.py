"""A guard over one of the host's sampling passes, with one thin adapter for each host. The maths is the engine's.

The hosts swallow exceptions from callbacks and scripts, so all that can fail runs inside the sampler's own calls.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from modules import devices, prompt_parser, shared
from torch import Tensor

from cce_engine.core.errors import CCEError
from cce_engine.defences.defence import Guard
from cce_engine.defences.hosted import HostedGuidance

from .host import IS_FORGE


def keep_inputs(call: Any) -> None:
    """For `on_cfg_denoiser`, the one place that sees the latents after any inpainting mask."""
    call.denoiser.cce_inputs = call


class GuardedPass:
    def __init__(self, guard: Guard, job: Any) -> None:
        self.denoiser, self.has_acted = job.sampler.model_wrap_cfg, False
        self._guard, self._job, self._failure = guard, job, None
        self._plain_forward, self.denoiser.forward = self.denoiser.forward, self._forward
        try:
            self._require_fit()
            self._encoded = {text: self._encode(text) for text in (guard.concept, "")}
        except Exception as error:
            self._failure = error

    def _require_fit(self) -> None:
        if self._guard.overrides("condition"):
            raise CCEError(f"The web UI cannot draw under {self._guard.name}. Use ComfyUI or the cce command.")
        if shared.opts.skip_early_cond or self._job.s_min_uncond:
            raise CCEError("Skip Early CFG and NGMS leave out a prediction that the guard needs. Set them to 0.")
        if (
            getattr(self._job, "refiner_checkpoint_info", None)
            or getattr(shared.sd_model, "cond_stage_key", "") == "edit"
        ):
            raise CCEError("A guard does not work with a refiner or with InstructPix2Pix.")
        if not any(getattr(shared.sd_model, f"is_{family}", False) for family in ("sd1", "sd2", "sdxl")):
            raise CCEError("A guard works with Stable Diffusion 1.x, 2.x and SDXL only.")

    def _encode(self, text: str) -> Any:
        """Of the text as it stands, which is how the engine reads it: brackets are no emphasis and no schedule."""
        job, plain = self._job, re.sub(r"[\\()\[\]]", r"\\\g<0>", text)
        size = (job.hr_upscale_to_x, job.hr_upscale_to_y) if self._is_hires else (job.width, job.height)
        prompts = prompt_parser.SdConditioning([plain] * len(job.prompts), True, width=size[0], height=size[1])
        with devices.autocast():
            return prompt_parser.get_learned_conditioning(shared.sd_model, prompts, 1)

    @property
    def _is_hires(self) -> bool:
        return getattr(self._job, "is_hr_pass", False)

    @cached_property
    def _run(self) -> HostedGuidance:
        return HostedGuidance(self._guard, self.denoiser.steps)

    def _forward(self, x: Tensor, sigma: Tensor, **arguments: Any) -> Tensor:
        if self._failure:
            raise self._failure
        self._scale = self._job.hr_cfg if IS_FORGE and self._is_hires else arguments["cond_scale"]
        self._guard.require_effect(self._scale)
        negatives = self._job.hr_negative_prompts if self._is_hires else self._job.negative_prompts
        if self._guard.negative_prompt and not any(map(str.strip, negatives)):
            self.has_acted = True
            return self._plain_forward(x, sigma, **arguments | {"uncond": self._encoded[self._guard.concept]})
        return self._corrected(lambda: self._plain_forward(x, sigma, **arguments))

    def _correction(self, negative: Tensor, positive: Tensor, noise_for: Callable[[Any], Tensor]) -> Tensor:
        def predict(text: str) -> Tensor:
            return noise_for(prompt_parser.reconstruct_cond_batch(self._encoded[text], 0))

        self.has_acted = True
        step = self.denoiser.step * self.denoiser.steps // self.denoiser.total_steps  # some samplers call twice a step
        return self._run.correction(step, self._scale, negative, positive, predict)

    def _corrected(self, forward: Callable[[], Tensor]) -> Tensor:
        raise NotImplementedError


class Automatic1111Pass(GuardedPass):
    def _corrected(self, forward: Callable[[], Tensor]) -> Tensor:
        self._plain_combine, self.denoiser.combine_denoised = self.denoiser.combine_denoised, self._combine
        try:
            return forward()
        finally:
            self.denoiser.combine_denoised = self._plain_combine

    def _combine(self, outputs: Tensor, rows: Any, uncond: Any, scale: float) -> Tensor:
        """The negative prompt's rows come last. Timestep samplers deal in noise, and the others in denoised latents."""
        call, count, self._scale = self.denoiser.cce_inputs, len(rows), scale
        x, sigma, image = (part[-count:] for part in (call.x, call.sigma, call.image_cond))
        is_noise = type(self.denoiser).__name__ == "CFGDenoiserTimesteps"

        def noise(output: Tensor) -> Tensor:
            return output if is_noise else (x - output) / sigma.view(-1, 1, 1, 1)

        def noise_for(text: Any) -> Tensor:
            texts = text if isinstance(text, dict) else {"c_crossattn": [text]}
            return noise(self.denoiser.inner_model(x, sigma, cond={**texts, "c_concat": [image]}))

        positive = self._plain_combine(outputs, rows, uncond, 1.0)  # the parts of an AND prompt as one
        change = self._correction(noise(outputs[-count:]), noise(positive), noise_for)
        combined = self._plain_combine(outputs, rows, uncond, scale)
        return combined + (change if is_noise else -sigma.view(-1, 1, 1, 1) * change).to(combined.dtype)


class ForgePass(GuardedPass):
    def _corrected(self, forward: Callable[[], Tensor]) -> Tensor:
        if self._scale == 1:
            raise CCEError("At CFG 1 Forge makes no negative prediction, which the guard needs. Use more than 1.")
        options = shared.sd_model.forge_objects.unet.model_options
        others = options.get("sampler_post_cfg_function", [])
        options["sampler_post_cfg_function"] = [self._after_guidance, *others]
        try:
            return forward()
        finally:
            options["sampler_post_cfg_function"] = others

    def _after_guidance(self, call: dict[str, Any]) -> Tensor:
        from backend.sampling.condition import compile_conditions
        from backend.sampling.sampling_function import calc_cond_uncond_batch

        x, sigma, negative = call["input"], call["sigma"].view(-1, 1, 1, 1), call["uncond"][0]

        def noise_for(text: Any) -> Tensor:
            (own,) = compile_conditions(text)  # over the negative's, which holds any ControlNet and inpainting input
            own = negative | own | {"model_conds": negative["model_conds"] | own["model_conds"]}
            return (
                x - calc_cond_uncond_batch(call["model"], [own], None, x, call["sigma"], call["model_options"])[0]
            ) / sigma

        n, p = ((x - call[name]) / sigma for name in ("uncond_denoised", "cond_denoised"))
        return call["denoised"] - sigma * self._correction(n, p, noise_for)


HostPass = ForgePass if IS_FORGE else Automatic1111Pass
