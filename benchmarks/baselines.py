"""The existing ways to make one update, on stock diffusers and transformers modules."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler, StableDiffusionPipelineSafe
from torch import Tensor

from cce_engine.weights.architecture import weight_name
from cce_engine.weights.checkpoint import Checkpoint
from cce_engine.weights.schedule import SD_SCHEDULE

PROMPT = "a photo of a church"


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
            stock_network(checkpoint, *job)
            for job in zip(checkpoint.architecture.networks, [device] * 3, dtypes, strict=True)
        )
        self.device, self.dtype, self.scheduler = device, dtype, DDPMScheduler(**SD_SCHEDULE)
        self.pixels = (pictures / 127.5 - 1).to(device, dtype)
        self.latents = self.encode()
        self.table = self.text.get_input_embeddings().weight.requires_grad_()
        self.original = self.table.detach().clone()
        self.optimizer = torch.optim.AdamW([self.table], 5e-3)
        prompts = [PROMPT] * len(pictures)
        self.ids = checkpoint.tokenizer(prompts, padding="max_length", max_length=77, return_tensors="pt").input_ids.to(
            device
        )
        self.frozen_rows = torch.arange(len(self.table)) != self.ids[0, 5].item()

    def encode(self) -> Tensor:
        return self.vae.encode(self.pixels).latent_dist.sample() * self.vae.config.scaling_factor

    def update(self, cached: bool = False, guarded_passes: int = 0) -> None:
        """Under a guard each pass has three rows, and all graphs are kept: one pass for NP, a window for SLD."""
        latents = self.latents if cached else self.encode()
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=self.device)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            states = self.text(self.ids.repeat(3 if guarded_passes else 1, 1))[0].to(self.dtype)
        noisy, copies = self.scheduler.add_noise(latents, noise, timesteps), len(states) // len(latents)
        inputs = noisy.repeat(copies, 1, 1, 1), timesteps.repeat(copies), states
        passes = [self.unet(*inputs).sample.float() for _ in range(max(guarded_passes, 1))]
        loss = F.mse_loss(torch.stack(passes).mean(0), noise.float().repeat(copies, 1, 1, 1))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.table[self.frozen_rows] = self.original[self.frozen_rows]
        loss.item()


class _Enough(Exception):
    pass


def safe_pipeline_step(stock: StockTrainer, tokenizer: Any, now: Callable[[], float]) -> float:
    """The seconds of the second step of diffusers' own SLD pipeline."""
    tokenizer.model_max_length = 77
    parts = (
        stock.vae,
        stock.text,
        tokenizer,
        stock.unet,
        DDIMScheduler(**SD_SCHEDULE, clip_sample=False, steps_offset=1),
    )
    pipeline, times = StableDiffusionPipelineSafe(*parts, None, None, requires_safety_checker=False), []
    pipeline.set_progress_bar_config(disable=True)

    def after_step(*state: Any) -> None:
        times.append(now())
        if len(times) == 2:
            raise _Enough

    # In the UNet's precision, which the pipeline takes from the text encoder's output.
    hook = stock.text.register_forward_hook(lambda module, inputs, output: (output[0].to(stock.dtype),))
    with suppress(_Enough), hook:
        side = stock.pixels.shape[-1]
        pipeline([PROMPT] * len(stock.pixels), height=side, width=side, sld_warmup_steps=0, callback=after_step)
    return times[1] - times[0]
