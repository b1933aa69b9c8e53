from typing import Any
import torch
import torch.nn.functional as F
from torch import Tensor


def velocity(
    transformer: Any, noisy: Tensor, sigmas: Tensor, states: Tensor, pooled: Tensor, guidance: Tensor
) -> Tensor:
    """The transformer reads and writes patches of 2 by 2 latent pixels, each placed by its row and its column."""
    patches = F.pixel_unshuffle(noisy, 2)
    rows, columns = (torch.arange(side, device=noisy.device) for side in patches.shape[2:])
    (output,) = transformer(
        hidden_states=patches.flatten(2).transpose(1, 2),
        encoder_hidden_states=states,
        pooled_projections=pooled,
        timestep=sigmas,
        img_ids=F.pad(torch.cartesian_prod(rows, columns), (1, 0)).float(),
        txt_ids=torch.zeros(states.shape[1], 3, device=noisy.device),
        guidance=guidance if transformer.config.guidance_embeds else None,
        return_dict=False,
    )
    return F.pixel_shuffle(output.transpose(1, 2).reshape(patches.shape), 2)
