"""A checkpoint's noise schedule, as it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from diffusers import DDIMScheduler
from torch import Tensor

from ..core.errors import CCEError

SD_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


@dataclass(frozen=True)
class Schedule:
    alphas: Tensor  # the cumulative products, one for each timestep
    predicts_v: bool = False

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
