"""Whether a model behaves as its prediction type says. Under the wrong one it trains and draws, but only mud."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.errors import CCEError
from ..sampling.pipeline import starting_noise
from .backbone import Model

# Cosines. On the lab, models that predict the noise echo it at 1.0, and one that predicts v at up to 0.43.
ECHO = 0.8
# That one follows v at about 0.7, and random weights at up to 0.3.
FOLLOWING = 0.5


def require_stated_prediction(model: Model) -> None:
    if _echoes_noise(model) == model.schedule.predicts_v:
        raise _wrong_type(model)


def refuse_other_prediction(model: Model, example: Tensor | None = None) -> None:
    """Lets untrained weights pass, which behave as neither type. Only an example's latent tells those from v."""
    if model.schedule.predicts_v:
        is_other = _echoes_noise(model)
    else:
        is_other = example is not None and not _echoes_noise(model) and _follows_v(model, example)
    if is_other:
        raise _wrong_type(model)


@torch.no_grad()
def _output(model: Model, noisy: Tensor, timestep: Tensor) -> Tensor:
    unconverted = replace(model, schedule=replace(model.schedule, predicts_v=False))
    return unconverted.predict_each(noisy, timestep, model.text.encode([""]))[0]


def _echoes_noise(model: Model) -> bool:
    """On pure noise, a model that predicts the noise returns its input, and one that predicts v does not."""
    noise, last = starting_noise(model, [0]), torch.tensor([len(model.schedule) - 1], device=model.device)
    return torch.cosine_similarity(_output(model, noise, last).flatten(), noise.flatten(), 0).item() > ECHO


def _follows_v(model: Model, example: Tensor) -> bool:
    latent, noise = example[None].to(model.device), starting_noise(model, [0])
    timestep = torch.tensor([len(model.schedule) // 5], device=model.device)
    signal, spread = model.schedule.scales(timestep)
    pair = _output(model, signal * latent + spread * noise, timestep), signal * noise - spread * latent
    output, v = ((part - part.mean((2, 3), keepdim=True)).flatten() for part in pair)  # means can agree by chance
    return torch.cosine_similarity(output, v, 0).item() > FOLLOWING


def _wrong_type(model: Model) -> CCEError:
    stated, other = ("v", "eps") if model.schedule.predicts_v else ("eps", "v")
    return CCEError(
        f"{model.checkpoint.name} is taken to predict {stated}, but does not behave so, and no result from it could be "
        f"trusted. If it predicts {other}, put `parameterization: {other}` in a .yaml file of the same name beside it, "
        "or in ComfyUI use ModelSamplingDiscrete."
    )
