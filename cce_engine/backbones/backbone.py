"""A model in memory, as the rest of the engine sees it: prompts to conditioning, and noisy latents to their noise."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..core.errors import CCEError, CopyError, first_line
from ..files.embeddings import Embedding
from ..runtime.batching import MicroBatcher
from ..runtime.devices import is_out_of_memory, layout_on, room_on, send
from ..runtime.parking import PASS_ROOM, Parking
from ..weights.checkpoint import Checkpoint
from .conditioning import Conditioning
from .process import NoiseProcess
from .text import TextEncoder

BACKWARD_COST = 2.2  # a pass forward and back to the text, in forward passes
WORKING_ROOM = 1.3  # memory in use at the peak, over the activations that are kept
USUAL_BATCH = 4
TRAINED_COPIES = 4  # beside a trained weight: its gradient, Adam's two moments, and temporary ones
VAE_BYTES_A_PIXEL = 8_000  # at the decoder's peak, in fp32
Around = Callable[[slice, Callable[[], Tensor]], Tensor]  # (some rows of a batch, their pass) -> their noise


@dataclass
class PassCounter:
    """A pass is one latent through the denoiser once. It measures work whatever the hardware."""

    passes: float = 0


@dataclass(frozen=True)
class Backbone(ABC):
    # In word lengths. A learned vector that grows past this begins to draw what the model never learned.
    longest_vector: ClassVar[float] = 3
    checkpoint: Checkpoint
    denoiser: Any
    vae: Any
    text: TextEncoder
    process: NoiseProcess
    device: torch.device
    dtype: torch.dtype
    resolution: int
    fingerprint: str  # of the denoiser and the text encoders
    vae_fingerprint: str
    counter: PassCounter
    parking: Parking

    @staticmethod
    @abstractmethod
    def parts(checkpoint: Checkpoint, encoders: list[Any], resolution: int, device: torch.device) -> dict[str, Any]:
        """Its `text` and its `process`."""

    @staticmethod
    @abstractmethod
    def prepare(networks: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        """Fits the networks that the loader has built to the device."""

    @abstractmethod
    def condition_ids(self, ids: Tensor, vectors: Tensor | None = None) -> Conditioning:
        """Differentiable in the learned `vectors`."""

    @abstractmethod
    def denoise(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        """The noise in each latent, in fp32."""

    @property
    @abstractmethod
    def latent_shape(self) -> tuple[int, int, int]: ...

    @property
    @abstractmethod
    def batch_limit(self) -> int:
        """The latents that one forward pass takes, unless memory runs out first."""

    @property
    @abstractmethod
    def activation_bytes(self) -> int:
        """What one latent keeps for the backward pass."""

    @property
    def settings(self) -> list[Any]:
        """What its results depend on, beside the weights and a table of timesteps."""
        return []

    @property
    def latent_shift(self) -> float:
        """What is taken from the VAE's latents before they are scaled."""
        return 0

    @cached_property
    def text_weights(self) -> list[Tensor]:
        return [weight for network in self.text.networks for weight in network.parameters()]

    @cached_property
    def weights(self) -> list[Tensor]:
        """All that a prediction and its backward pass need."""
        return [*self.text_weights, *self.denoiser.parameters()]

    @property
    def is_live(self) -> bool:
        return bool(self.checkpoint.live)

    @property
    def layout(self) -> torch.memory_format:
        """A user's hooks may `view` what they are given."""
        return torch.contiguous_format if self.is_live else layout_on(self.device)

    def make_room(self, room: int = PASS_ROOM) -> None:
        """Until `room` bytes are free, if parking the VAE and other backbones' weights can free them."""
        self.parking.make_room(self.weights, room)

    @torch.no_grad()
    def condition(self, prompts: Sequence[str], embedding: Embedding | None = None) -> Conditioning:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        if embedding:
            ids = self.text.ids(list(distinct), embedding.token, len(embedding.vectors))
        else:
            ids = self.text.ids(list(distinct))
        conditioning = self.condition_ids(ids, self.text.vectors_of(embedding) if embedding else None)
        return conditioning[[distinct[prompt] for prompt in prompts]]

    def predict(
        self, noisy: Tensor, t: Tensor, conditioning: Conditioning, around: Around = lambda rows, denoise: denoise()
    ) -> Tensor:
        """A single time or a single prompt serves the whole batch."""
        t, conditioning = t.expand(len(noisy)), conditioning.expand(len(noisy))
        size = self.pass_size(len(noisy))
        parts = (slice(start, start + size) for start in range(0, len(noisy), size))
        noise = torch.cat([around(at, partial(self.denoise, noisy[at], t[at], conditioning[at])) for at in parts])
        self.counter.passes += len(noisy) * (BACKWARD_COST if noise.requires_grad else 1)
        return noise

    def pass_size(self, count: int) -> int:
        return count if torch.is_grad_enabled() or self.device.type == "cpu" else self.batch_limit

    def predict_each(self, noisy: Tensor, t: Tensor, *conditionings: Conditioning) -> tuple[Tensor, ...]:
        """The same latents under several prompts, as one batch."""
        copies = len(conditionings)
        joined = Conditioning.cat([each.expand(len(noisy)) for each in conditionings])
        return self.predict(torch.cat([noisy] * copies), t.expand(len(noisy)).repeat(copies), joined).chunk(copies)

    def starting_noise(self, seeds: Sequence[int]) -> Tensor:
        """One generator a picture, on the CPU: a seed gives the same start in any batch and on any device."""
        draws = [torch.randn(self.latent_shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return send(torch.stack(draws), self.device)

    def with_own_modules(self) -> "Backbone":
        """A copy whose denoiser can be hooked or have layers replaced. It shares the weights."""
        self.parking.fetch(self.weights)
        weights = {id(weight): weight for weight in self.denoiser.parameters()}
        try:
            return replace(self, denoiser=copy.deepcopy(self.denoiser, weights))
        except (TypeError, RuntimeError) as error:  # from what a user's module holds
            if not self.is_live or is_out_of_memory(error):
                raise
            raise CopyError(f"The UNet cannot be copied: {first_line(error)}") from error

    def training_batcher(self) -> MicroBatcher:
        """Sized ahead, because Windows' CUDA driver spills into main memory where others report that they ran out."""
        reserved = TRAINED_COPIES * sum(weight.nbytes for weight in self.weights if weight.requires_grad)
        each = WORKING_ROOM * self.activation_bytes * (2 if reserved else 1)  # trained layers keep their inputs too
        self.make_room(reserved + int(USUAL_BATCH * each))
        fitting = int((room_on(self.device) - reserved) / each)
        if fitting <= 0:
            self._checkpoint_gradients()
        return MicroBatcher(max(1, min(fitting, self.batch_limit)), self._checkpoint_gradients)

    def _checkpoint_gradients(self) -> None:
        self.denoiser.enable_gradient_checkpointing()
        for module in self.denoiser.modules():  # older diffusers checkpoints only in training mode
            if hasattr(module, "gradient_checkpointing"):
                module.training = True

    def _fetch_vae(self) -> None:
        self.parking.make_room(list(self.vae.parameters()), VAE_BYTES_A_PIXEL * self.resolution**2)

    @property
    def vae_batch_size(self) -> int:
        pixels = self.resolution**2
        if self.device.type == "cpu":  # a larger batch only falls out of the cache
            return max(1, 2**15 // pixels)
        return max(1, min(self.batch_limit, room_on(self.device) // (2 * VAE_BYTES_A_PIXEL * pixels)))

    @torch.no_grad()
    def encode(self, pictures: Tensor) -> Tensor:
        """[n, 2, channels, side, side]: the mean and the standard deviation of each picture's latent."""
        self._fetch_vae()
        pixels = (pictures.to(self.device) / 127.5 - 1).to(self.vae.dtype, memory_format=self.layout)
        posterior = self.vae.encode(pixels).latent_dist
        moments = torch.stack([posterior.mean - self.latent_shift, posterior.std], dim=1).float().contiguous()
        return _finite(moments * self.vae.config.scaling_factor, "The VAE encoded the pictures")

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        self._fetch_vae()
        latents = latents.to(self.device) / self.vae.config.scaling_factor + self.latent_shift
        latents = latents.to(self.vae.dtype, memory_format=self.layout)

        def decode(size: int) -> Tensor:
            return torch.cat([self.vae.decode(batch).sample for batch in latents.split(size)]).float().contiguous()

        pixels = MicroBatcher(self.vae_batch_size).run(decode, len(latents))
        return ((_finite(pixels, "The model drew") + 1) * 127.5).round().clamp(0, 255).to("cpu", torch.uint8)


def _finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise CCEError(f"{what} with values that are not finite. Its weights may be broken; if not, try fp32.")
    return values
