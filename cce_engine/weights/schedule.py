"""A checkpoint's noise schedule, as it is stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler
from torch import Tensor

from ..core.errors import CCEError, some_of

SD_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
FLOW_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
UNFOLLOWED = ["invert_sigmas", "shift_terminal", "stochastic_sampling"]
UNFOLLOWED += [f"use_{kind}_sigmas" for kind in ("karras", "exponential", "beta")]


@dataclass(frozen=True)
class FlowShift:
    """How far a flow's times lean towards the noise. The logarithm of the shift grows with the picture's tokens."""

    start: float
    slope: float = 0

    def log_shift(self, tokens: int) -> float:
        return self.start + self.slope * tokens


@dataclass(frozen=True)
class Schedule:
    alphas: Tensor  # the cumulative products, one for each timestep
    predicts_v: bool = False
    flow: FlowShift | None = None  # for a flow, whose time is continuous, in place of the alphas

    @property
    def betas(self) -> list[float]:
        alphas = self.alphas.double()
        return (1 - alphas / F.pad(alphas, (1, -1), value=1)).tolist()

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "Schedule":
        prediction = config.get("prediction_type", "epsilon")
        if prediction not in ("epsilon", "v_prediction"):
            raise CCEError(f"The model's prediction type {prediction!r} is not supported.")
        # A zero-terminal-SNR schedule ends at exactly 0, which sampling divides by.
        alphas = DDIMScheduler.from_config(config).alphas_cumprod.clamp(min=2**-24)
        return Schedule(alphas, prediction == "v_prediction")

    @staticmethod
    def of_flow(start: float, slope: float = 0) -> "Schedule":
        return Schedule(torch.ones(1), flow=FlowShift(start, slope))

    @staticmethod
    def from_flow_config(config: Mapping[str, Any]) -> "Schedule":
        usual = {"_class_name": FLOW_SCHEDULER, "time_shift_type": "exponential", "num_train_timesteps": 1000}
        unusual = [name for name in usual if config.get(name, usual[name]) != usual[name]]
        if unusual := [*unusual, *filter(config.get, UNFOLLOWED)]:
            found = some_of(f"{name} = {config[name]}" for name in unusual)
            raise CCEError(f"CCE does not sample as the model's scheduler does, which has {found}.")
        if not config.get("use_dynamic_shifting"):
            return Schedule.of_flow(math.log(config.get("shift", 1)))
        few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        slope = (config.get("max_shift", 1.15) - config.get("base_shift", 0.5)) / (many - few)
        return Schedule.of_flow(config.get("base_shift", 0.5) - slope * few, slope)
