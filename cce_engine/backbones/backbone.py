"""A model in memory: frozen networks on a device, and the guard that it runs under."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.choices import MAX_RESOLUTION
from ..core.errors import CCEError, require_range
from ..core.progress import Progress, Update, silent
from ..defences.defence import Guard
from ..files.tensors import LazyTensor
from ..lab import is_lab_vocabulary
from ..runtime.devices import keep_freed_blocks, layout_on, pick_device, pick_dtype
from ..weights.architecture import weight_name
from ..weights.checkpoint import Checkpoint
from ..weights.fingerprint import combined_digest, tensor_digest
from ..weights.schedule import Schedule
from .text import TextEncoder
from .unet import Shared, UNetPass

# Latent pixels times first-level channels that one forward pass takes, unless memory runs out first.
CPU_PASS_SIZE = 2**18
ACCELERATOR_PASS_SIZE = 2**25


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    unet: Any
    vae: Any
    text: TextEncoder
    schedule: Schedule
    device: torch.device
    dtype: torch.dtype
    fingerprint: str
    resolution: int
    is_lab: bool
    guard: Guard | None = None

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        side = self.resolution // self.checkpoint.architecture.vae_factor
        return self.unet.config.in_channels, side, side

    @property
    def rows_per_pass(self) -> int:
        size = self.latent_shape[1] ** 2 * self.unet.config.block_out_channels[0]
        return max(1, min(512, (CPU_PASS_SIZE if self.device.type == "cpu" else ACCELERATOR_PASS_SIZE) // size))

    @property
    def pictures_per_pass(self) -> int:
        """For the VAE, whose activations at full size take a gigabyte a picture."""
        return max(1, 2**15 // self.resolution**2)

    def predict_noise(self, noisy: Tensor, timesteps: Tensor, states: Tensor, shared: Shared | None = None) -> Tensor:
        """In fp32, whatever the UNet computes in."""
        return self.predict_each(noisy, timesteps, states, shared=shared)[0]

    def predict_each(
        self, noisy: Tensor, timesteps: Tensor, *states: Tensor, shared: Shared | None = None
    ) -> tuple[Tensor, ...]:
        """A prediction of the same latents for each prompt. A prompt or timestep of one row serves all latents."""
        rows = 1 if all(len(prompt) == 1 or prompt.stride(0) == 0 for prompt in states) else len(noisy)
        prompts = torch.cat([prompt.expand(len(noisy), -1, -1)[:rows] for prompt in states])
        text, added = self.text.split(prompts.to(self.dtype))
        if added is not None:
            shared = None  # SDXL's prompts differ from the first layer on
            added = torch.cat([added, self._sizes(noisy).expand(len(added), -1)], 1)
        run = UNetPass(self.unet, text, len(noisy) * len(states), self.unet.recomputes, shared)
        output = run(noisy.to(self.dtype, memory_format=layout_on(self.device)), timesteps, added)
        parts = output.to(torch.float32, memory_format=torch.contiguous_format).chunk(len(states))
        return tuple(self.schedule.noise_from(part, noisy, timesteps) for part in parts)

    def _sizes(self, noisy: Tensor) -> Tensor:
        """What SDXL is told of the picture: its original size, a crop at the origin, and the size to draw."""
        size = [side * self.checkpoint.architecture.vae_factor for side in noisy.shape[2:]]
        sizes = torch.tensor([*size, 0, 0, *size]).to(self.device, non_blocking=self.device.type == "cuda")
        return self.unet.add_time_proj(sizes).view(1, -1).to(self.dtype)

    @torch.no_grad()
    def encode(self, pictures: Tensor) -> Tensor:
        """[n, 2, channels, side, side]: the mean and the standard deviation of each picture's latent."""
        pixels = (pictures.to(self.device) / 127.5 - 1).to(self.vae.dtype, memory_format=layout_on(self.device))
        posterior = self.vae.encode(pixels).latent_dist
        moments = (
            torch.stack([posterior.mean, posterior.std], dim=1).float().contiguous() * self.vae.config.scaling_factor
        )
        return _finite(moments, "The VAE encoded the pictures")

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        latents = (latents / self.vae.config.scaling_factor).to(self.vae.dtype, memory_format=layout_on(self.device))
        pixels = self.vae.decode(latents).sample.float().contiguous()
        return ((_finite(pixels, "The model drew") + 1) * 127.5).round().clamp(0, 255).to("cpu", torch.uint8)


def _finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise CCEError(f"{what} with values that are not finite. Its weights may be broken; if not, try fp32.")
    return values


def checked_resolution(checkpoint: Checkpoint, resolution: int | None) -> int:
    if resolution is None:
        return checkpoint.architecture.resolution
    factor = checkpoint.architecture.vae_factor
    require_range("The resolution", resolution, 2 * factor, MAX_RESOLUTION)
    if resolution % factor:
        raise CCEError(f"The resolution must be a multiple of {factor}, not {resolution}.")
    return resolution


class Builder:
    """Loads checkpoints onto one device. Models from one builder share the weights that they have in common."""

    def __init__(
        self, device: str = "auto", dtype: str = "auto", resolution: int | None = None, progress: Progress = silent
    ) -> None:
        keep_freed_blocks()
        self._device = pick_device(device)
        self._dtype = dtype
        self._resolution = resolution
        self._progress = progress
        self._loaded: dict[LazyTensor, tuple[nn.Parameter, bytes]] = {}

    def build(self, checkpoint: Checkpoint, guard: Guard | None = None) -> Model:
        resolution = checked_resolution(checkpoint, self._resolution)
        dtype = pick_dtype(self._dtype, self._device, checkpoint.architecture.is_small)
        # The text encoder carries the gradient's last stretch and costs little; the VAE can overflow in fp16.
        dtypes = {
            "unet": dtype,
            "vae": torch.float32 if dtype == torch.float16 else dtype,
        }
        for done, (name, lazy) in enumerate(checkpoint.weights.items(), 1):
            if lazy not in self._loaded:
                self._loaded[lazy] = self._load(lazy, dtypes.get(name.split(".")[0], torch.float32))
            self._progress(Update("Loading the model", done, len(checkpoint.weights)))
        unet, *text_encoders, vae = (self._network(checkpoint, name) for name in checkpoint.architecture.networks)
        unet.recomputes = False  # until a trainer finds that the activations do not fit
        digests = (
            self._loaded[lazy][1] for name, lazy in sorted(checkpoint.weights.items()) if not name.startswith("vae.")
        )
        return Model(
            checkpoint=checkpoint,
            unet=unet,
            vae=vae,
            text=TextEncoder(text_encoders, checkpoint.tokenizer, checkpoint.added_words, checkpoint.architecture),
            schedule=checkpoint.schedule.to(self._device),
            device=self._device,
            dtype=dtype,
            fingerprint=combined_digest(digests),
            resolution=resolution,
            is_lab=is_lab_vocabulary(checkpoint.tokenizer),
            guard=guard,
        )

    def _load(self, lazy: LazyTensor, dtype: torch.dtype) -> tuple[nn.Parameter, bytes]:
        tensor = lazy.read()
        # A host's inference tensors cannot be saved for a backward pass, but copies of them can.
        layout = layout_on(self._device) if tensor.ndim == 4 else torch.contiguous_format
        weight = tensor.to(self._device, dtype, copy=True, memory_format=layout)
        return nn.Parameter(weight, requires_grad=False), tensor_digest(tensor)

    def _network(self, checkpoint: Checkpoint, network: str) -> Any:
        module = checkpoint.architecture.skeleton(network)
        for path, layer in module.named_modules():
            for key, _ in list(layer.named_parameters(recurse=False)):
                name = weight_name(network, f"{path}.{key}".lstrip("."))
                setattr(layer, key, self._loaded[checkpoint.weights[name]][0])
            if hasattr(layer, "position_ids"):
                layer.position_ids = torch.arange(layer.position_ids.shape[1], device=self._device)[None]
        return module.eval()
