"""Whether a UNet behaves as its prediction type says. Under the wrong one it trains and draws, but only mud."""

import torch
from torch import Tensor

from ..core.errors import CCEError
from .backbone import Backbone
from .stable_diffusion import StableDiffusion

# Cosines, from small models. Those that predict the noise echo it at 1.0, and one that predicts v at up to 0.43.
ECHO = 0.8
# That one follows v at about 0.7, and random weights at up to 0.3.
FOLLOWING = 0.5


@torch.no_grad()
def refuse_other_prediction(backbone: Backbone, example: Tensor | None = None) -> None:
    """Only on evidence of the other type: broken weights behave as neither. Evidence of v needs an example."""
    if not isinstance(backbone, StableDiffusion):
        return
    if backbone.checkpoint.schedule.predicts_v:
        stated, other = "v", "eps"
        is_other = _echoes_noise(backbone)
    else:
        stated, other = "eps", "v"
        is_other = example is not None and not _echoes_noise(backbone) and _follows_v(backbone, example)
    if is_other:
        raise CCEError(
            f"{backbone.checkpoint.name} is taken to predict {stated}, but does not behave so, and no result from it "
            f"could be trusted. If it predicts {other}, put `parameterization: {other}` in a .yaml file of the same "
            "name beside it, or in ComfyUI use ModelSamplingDiscrete."
        )


def _echoes_noise(backbone: StableDiffusion) -> bool:
    """On pure noise, a model that predicts the noise returns its input, and one that predicts v does not."""
    noise = backbone.starting_noise([0])
    output = backbone.unet_output(noise, torch.ones(1, device=backbone.device), backbone.condition([""]))
    return torch.cosine_similarity(output.flatten(), noise.flatten(), 0).item() > ECHO


def _follows_v(backbone: StableDiffusion, example: Tensor) -> bool:
    latent, noise = example[None].to(backbone.device), backbone.starting_noise([0])
    t = torch.tensor([0.2], device=backbone.device)
    signal, spread = backbone.process.scales(t)
    output = backbone.unet_output(signal * latent + spread * noise, t, backbone.condition([""]))
    v = signal * noise - spread * latent
    return torch.cosine_similarity(_centred(output), _centred(v), 0).item() > FOLLOWING


def _centred(latent: Tensor) -> Tensor:
    """Without the channels' means, which can agree by chance."""
    return (latent - latent.mean((2, 3), keepdim=True)).flatten()
