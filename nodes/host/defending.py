"""Defences that act inside the denoiser or on the prompt's states, as patches on a MODEL. The maths is the engine's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...cce_engine.core.errors import CCEError
from ...cce_engine.defences.defence import Defence, Reader
from ...cce_engine.defences.passes import Pass
from .prompts import prompt_of

ADAPTER = "cce_adapter"
Wrapper = Callable[..., Tensor]  # around the host's `apply_model`


def step_at(sigmas: Tensor, sigma: Tensor) -> int:
    """Samplers call once, twice or more a step, so the step is told by the noise level."""
    return max(int((sigmas.to(sigma) >= float(sigma.max()) * (1 - 1e-5)).sum()) - 1, 0)


def wrap_model(guider: Any, key: str, wrapper: Wrapper) -> None:
    """For this run only, since the guider's options are a copy."""
    add_wrapper_with_key(WrappersMP.APPLY_MODEL, key, wrapper, guider.model_options, is_model_options=True)


class PromptedRun:
    """One sampling run under a defence that reads the prompt."""

    def __init__(self, defence: Defence, read: Reader, guider: Any, sigmas: Tensor) -> None:
        if not guider.conds.get("positive"):
            raise CCEError(f"{defence.name} needs a positive prompt, but this guider has none. Use KSampler.")
        prompt = prompt_of(guider.conds["positive"], defence.name)
        self._prompt = prompt.with_notes(read(prompt)).to(guider.model_patcher.load_device)
        self._defence, self._sigmas, self._uuid = defence, sigmas, guider.conds["positive"][0]["uuid"]

    def _pass(self, model: Any, sigma: Tensor, options: dict[str, Any]) -> Pass:
        """The host joins the latents of each prompt into one batch, in an order of its own."""
        is_prompt = torch.tensor([uuid == self._uuid for uuid in options["uuids"]], device=sigma.device)
        is_prompt = is_prompt.repeat_interleave(len(sigma) // len(is_prompt))
        t = (model.model_sampling.timestep(sigma) + 0.5) / len(model.model_sampling.sigmas)
        step = torch.full_like(sigma, step_at(self._sigmas, sigma), dtype=torch.long)
        return Pass(self._prompt.expand(len(sigma)), t, step, len(self._sigmas) - 1, is_prompt)

    def within_pass(self, executor: Any, *inputs: Any, **others: Any) -> Tensor:
        _, sigma, *_, options = inputs
        with self._pass(executor.class_obj, sigma, options):
            return executor(*inputs, **others)

    def with_states(self, executor: Any, *inputs: Any, **others: Any) -> Tensor:
        x, sigma, joined, states, control, options = inputs
        now = self._pass(executor.class_obj, sigma, options)
        if now.is_prompt.any():
            with now:
                changed = self._defence.condition(now.prompt, now.t).states
            changed = changed.repeat(1, states.shape[1] // changed.shape[1], 1)  # as the host pads beside a longer text
            states = torch.where(now.is_prompt[:, None, None], changed.to(states), states)
        return executor(x, sigma, joined, states, control, options, **others)


def with_added_layers(model: Any, defence: Any, read: Reader | None, host_layers: dict[str, str]) -> Any:
    """`host_layers` has the host's name for each of diffusers'. Only a defence with `read` needs the prompt."""
    if present := model.get_attachment(ADAPTER):
        raise CCEError(f"This model already has a {present.method} erasure. A wire takes one of SPM and Receler.")

    def sample(executor: Any, *inputs: Any, **options: Any) -> Any:
        guider, sigmas = executor.class_obj, inputs[3]
        if read:
            wrap_model(guider, ADAPTER, PromptedRun(defence, read, guider, sigmas).within_pass)
        hooks = defence.hooks(guider.model_patcher.load_device)
        wrap_model(guider, ADAPTER, partial(_hooked, {host_layers[layer]: hook for layer, hook in hooks.items()}))
        return executor(*inputs, **options)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, ADAPTER, sample)
    model.set_attachments(ADAPTER, defence.adapter)
    return model


def _hooked(hooks: dict[str, Any], executor: Any, *inputs: Any, **others: Any) -> Tensor:
    """For one pass only, because every clone of the wire shares these modules."""
    with ExitStack() as handles:
        for layer, hook in hooks.items():
            handles.enter_context(executor.class_obj.get_submodule(layer).register_forward_hook(hook))
        return executor(*inputs, **others)
