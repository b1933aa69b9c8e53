"""SDXL: two text encoders, whose states stand side by side, and a UNet that is also told the picture's size."""

import torch
from torch import Tensor

from ..runtime.devices import send
from .conditioning import Conditioning
from .stable_diffusion import StableDiffusion


class StableDiffusionXL(StableDiffusion):
    longest_vector = 1.0  # through the pooled output, a word also reaches every residual block

    def condition_ids(self, ids: Tensor, vectors: Tensor | None = None) -> Conditioning:
        self.parking.fetch(self.text_weights)
        architecture = self.checkpoint.architecture
        ends = (ids == self.text.tokenizer.eos_token_id).int().argmax(1)
        is_padding = torch.arange(self.text.length, device=ids.device) > ends[:, None]
        first = self.text.run(0, ids, vectors)
        second = self.text.run(1, ids.masked_fill(is_padding, architecture.padding[1]), vectors)
        states = torch.cat([output.hidden_states[architecture.text_layer] for output in (first, second)], -1)
        end_states = second.last_hidden_state[torch.arange(len(ids), device=ids.device), ends]
        return Conditioning(ids, states.float(), self.text.networks[1].text_projection(end_states).float(), vectors)

    def added_conditions(self, noisy: Tensor, conditioning: Conditioning) -> dict[str, Tensor]:
        """The sizes are the picture's original one, a crop at the origin, and the one to draw."""
        assert conditioning.pooled is not None
        size = [side * self.checkpoint.architecture.vae_factor for side in noisy.shape[2:]]
        sizes = send(torch.tensor([[*size, 0, 0, *size]]), self.device)
        return {"text_embeds": conditioning.pooled.to(self.dtype), "time_ids": sizes.expand(len(noisy), -1)}
