"""FLUX.1's networks: a flow transformer, which the engine names `unet` like any denoiser, with CLIP-L and T5."""

from dataclasses import dataclass
from typing import Any, ClassVar

import diffusers
import transformers
from packaging.version import Version

from ..core.errors import CCEError, some_of
from .architecture import Architecture
from .families import FLUX, Family, Sampling

PIPELINE = "FluxPipeline"
OLDEST_DIFFUSERS = "0.35"
LATENT_SCALE, LATENT_SHIFT = FLUX.latent_scale, 0.1159
PATCH = 2  # the side of the latent pixels that make one token
DEV = Sampling(3.5, solver="Euler")
SCHNELL = Sampling(1.0, solver="Euler", takes_guidance=False, steps=4)
DEV_TEXT_LENGTH, SCHNELL_TEXT_LENGTH = 512, 256
KEPT_WIDTHS = 27  # activations that a block keeps of each token, in widths
T5_TABLES = ("shared.weight", "relative_attention_bias.weight")


def transformer_class() -> Any:
    if Version(diffusers.__version__) < Version(OLDEST_DIFFUSERS):
        raise CCEError(f"{FLUX.name} needs diffusers {OLDEST_DIFFUSERS} or newer, not {diffusers.__version__}.")
    return diffusers.FluxTransformer2DModel


@dataclass(frozen=True)
class FluxArchitecture(Architecture):
    reduced: ClassVar[tuple[str, ...]] = ("unet.", "text_encoder_2.")
    text_length: int = DEV_TEXT_LENGTH  # T5 reads its padding too, so this changes every state

    @property
    def family(self) -> Family:
        return FLUX

    @property
    def sampling(self) -> Sampling:
        return DEV if self.unet.get("guidance_embeds") else SCHNELL

    @property
    def text_widths(self) -> tuple[int, ...]:
        return self.text_encoder["hidden_size"], self.text_encoder_2["d_model"]

    @property
    def resolution(self) -> int:
        return self.vae.get("sample_size", FLUX.sample_size * self.vae_factor)

    @property
    def resolution_step(self) -> int:
        return PATCH * self.vae_factor

    def unusual_settings(self) -> list[str]:
        config = self.skeleton("unet").config
        channels = PATCH**2 * self.vae.get("latent_channels", 16)
        usual = {"in_channels": channels, "out_channels": channels, "patch_size": 1}
        usual |= dict(zip(("pooled_projection_dim", "joint_attention_dim"), self.text_widths, strict=True))
        unusual = [f"{name} = {config[name]}" for name in usual if config[name] not in (None, usual[name])]
        is_gated = self.text_encoder_2.get("feed_forward_proj", "").startswith("gated")
        return unusual if is_gated else [*unusual, "a T5 without gated layers"]

    def require_usual(self, name: str) -> None:
        if unusual := self.unusual_settings():
            raise CCEError(
                f"{name} is not {FLUX.name} dev or schnell, with its own encoders: it has {some_of(unusual)}."
            )

    def _new(self, network: str) -> Any:
        if network == "unet":
            return transformer_class().from_config(self.unet)
        if network != "text_encoder_2":
            return super()._new(network)
        # Without dropout, since it recomputes its activations only in training mode.
        t5 = transformers.T5EncoderModel(transformers.T5Config(**self.text_encoder_2 | {"dropout_rate": 0}))
        t5.set_input_embeddings(t5.shared)
        return t5

    def stays_as_stored(self, name: str) -> bool:
        return name.startswith(self.reduced) and len(self.shapes[name]) == 2 and not name.endswith(T5_TABLES)

    def kept_values(self, side: int) -> int:
        unet, t5 = self.unet, self.text_encoder_2
        width = unet["num_attention_heads"] * unet["attention_head_dim"]
        tokens = (side // PATCH) ** 2 + self.text_length
        in_t5 = 8 * t5["d_model"] + 8 * t5["d_ff"] + 2 * t5["num_heads"] * self.text_length  # for each token and layer
        blocks = unet["num_layers"] + unet["num_single_layers"]
        return KEPT_WIDTHS * width * tokens * blocks + 2 * in_t5 * self.text_length * t5["num_layers"]  # T5's are fp32
