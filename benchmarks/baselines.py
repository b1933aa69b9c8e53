"""The existing ways to make one update, on stock diffusers and transformers modules."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from torch import Tensor

from cce_engine.models.architecture import NETWORKS, weight_name
from cce_engine.models.checkpoint import Checkpoint
from cce_engine.models.schedule import SD_SCHEDULE


def stock_network(checkpoint: Checkpoint, network: str, device: torch.device, dtype: torch.dtype) -> Any:
    module = checkpoint.architecture.skeleton(network).to(dtype).to_empty(device=device)
    module.load_state_dict({key: checkpoint.weights[weight_name(network, key)].read() for key in module.state_dict()})
    for name, buffer in module.named_buffers():
        if name.endswith("position_ids"):
            buffer.copy_(torch.arange(buffer.shape[1]))
    return module.requires_grad_(False)


class StockTrainer:
    """The work of the paper's script: a VAE pass each update, and AdamW over the whole token table.

    With `cached`, the latents are encoded once, as kohya's trainer can be set to. Both use SDPA attention.
    """

    def __init__(self, checkpoint: Checkpoint, pictures: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        dtypes = (dtype, torch.float32, dtype)
        self.unet, self.text, self.vae = (
            stock_network(checkpoint, *job) for job in zip(NETWORKS, [device] * 3, dtypes, strict=True)
        )
        self.device, self.dtype, self.scheduler = device, dtype, DDPMScheduler(**SD_SCHEDULE)
        self.pixels = (pictures / 127.5 - 1).to(device, dtype)
        self.latents = self.encode()
        self.table = self.text.get_input_embeddings().weight.requires_grad_()
        self.original = self.table.detach().clone()
        self.optimiser = torch.optim.AdamW([self.table], 5e-3)
        prompts = ["a photo of a church"] * len(pictures)
        self.ids = checkpoint.tokenizer(prompts, padding="max_length", max_length=77, return_tensors="pt").input_ids.to(
            device
        )
        self.frozen_rows = torch.arange(len(self.table)) != self.ids[0, 5].item()

    def encode(self) -> Tensor:
        return self.vae.encode(self.pixels).latent_dist.sample() * self.vae.config.scaling_factor

    def update(self, cached: bool) -> None:
        latents = self.latents if cached else self.encode()
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=self.device)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            states = self.text(self.ids)[0].to(self.dtype)
        prediction = self.unet(self.scheduler.add_noise(latents, noise, timesteps), timesteps, states).sample
        loss = F.mse_loss(prediction.float(), noise.float())
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        with torch.no_grad():
            self.table[self.frozen_rows] = self.original[self.frozen_rows]
        loss.item()
