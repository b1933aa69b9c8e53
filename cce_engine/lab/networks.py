"""The lab's untrained networks, shaped like each family's, and how they are saved as a diffusers pipeline.

ComfyUI's networks fix GroupNorm at 32 groups, so these do too.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel
from safetensors.torch import save_file
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from ..files.outputs import write_json
from ..weights.architecture import SIZE_WIDTH
from ..weights.schedule import SD_SCHEDULE
from ..weights.vocabulary import END
from .captions import write_tokenizer
from .painting import SIZE

TEXT_WIDTH = 64
TEXT_LENGTH = 77
SHAPES = ("sd1", "sd2", "sdxl")
SUFFIXES = ("", "_2")


@dataclass(frozen=True)
class Networks:
    unet: Any
    encoders: list[Any]
    tokenizers: list[Any]
    scheduler: Any

    def predict(self, noisy: Tensor, times: Tensor, texts: list[str]) -> Tensor:
        """As diffusers' pipelines do, so that the engine has no part in what the lab knows."""
        ids = [torch.tensor(tokenizer(texts, padding="max_length").input_ids) for tokenizer in self.tokenizers]
        if len(self.encoders) == 1:
            return self.unet(noisy, times, self.encoders[0](ids[0])[0]).sample
        outputs = [encoder(rows, output_hidden_states=True) for encoder, rows in zip(self.encoders, ids, strict=True)]
        states = torch.cat([output.hidden_states[-2] for output in outputs], -1)
        sizes = torch.tensor([[SIZE, SIZE, 0, 0, SIZE, SIZE]]).expand(len(noisy), -1)
        extra = {"text_embeds": outputs[1].text_embeds, "time_ids": sizes}
        return self.unet(noisy, times, states, added_cond_kwargs=extra).sample

    def save(self, folder: Path) -> None:
        self.unet.half().save_pretrained(folder / "unet")
        self.scheduler.save_pretrained(folder / "scheduler")
        index: dict[str, Any] = {"_class_name": "StableDiffusionXLPipeline", "force_zeros_for_empty_prompt": False}
        if len(self.encoders) == 1:
            index = {"_class_name": "StableDiffusionPipeline", "requires_safety_checker": False}
            index |= {"safety_checker": [None, None], "feature_extractor": [None, None]}
        for name, kind in (("unet", "UNet2DConditionModel"), ("vae", "AutoencoderKL"), ("scheduler", "DDIMScheduler")):
            index[name] = ["diffusers", kind]
        for suffix, encoder in zip(SUFFIXES, self.encoders, strict=False):
            save_text_encoder(encoder, folder / f"text_encoder{suffix}")
            index[f"text_encoder{suffix}"] = ["transformers", type(encoder).__name__]
            index[f"tokenizer{suffix}"] = ["transformers", "CLIPTokenizer"]
        write_json(folder / "model_index.json", index)


def new_networks(folder: Path, shape: str) -> Networks:
    """Writes the tokenizers into `folder`. The `sd2` shape predicts v."""
    pads = {"sd1": [END], "sd2": ["!"], "sdxl": [END, "!"]}[shape]
    tokenizers = []
    for suffix, pad in zip(SUFFIXES, pads, strict=False):
        write_tokenizer(folder / f"tokenizer{suffix}", TEXT_LENGTH, pad)
        tokenizers.append(CLIPTokenizer.from_pretrained(folder / f"tokenizer{suffix}"))
    if shape == "sdxl":
        encoders = [
            new_text_encoder(CLIPTextModel, tokenizers[0], TEXT_WIDTH // 2, "quick_gelu"),
            new_text_encoder(CLIPTextModelWithProjection, tokenizers[1], TEXT_WIDTH, "gelu"),
        ]
        for encoder in encoders:
            _raise_hidden_states(encoder)
    else:
        encoders = [
            new_text_encoder(CLIPTextModel, tokenizers[0], TEXT_WIDTH, "gelu" if shape == "sd2" else "quick_gelu")
        ]
    scheduler = DDIMScheduler(
        **SD_SCHEDULE,
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
        prediction_type="v_prediction" if shape == "sd2" else "epsilon",
    )
    unet = _unet(shape, sum(encoder.config.hidden_size for encoder in encoders))
    # Through fp16, so that what the denoiser learns from is exactly what is stored.
    return Networks(unet, [encoder.half().float() for encoder in encoders], tokenizers, scheduler)


def new_text_encoder(kind: Any, tokenizer: Any, width: int, activation: str) -> Any:
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        hidden_act=activation,
        intermediate_size=2 * width,
        projection_dim=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=TEXT_LENGTH,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    encoder = kind(config)
    # Random layers at their usual scale would drown the words, whose vectors are as small as CLIP's.
    for name, weight in encoder.named_parameters():
        if name.endswith(("out_proj.weight", "fc2.weight")):
            weight.data *= 0.05
        elif name.endswith("position_embedding.weight"):
            weight.data *= 0.3
    return encoder


def _raise_hidden_states(encoder: Any) -> None:
    """SDXL reads its encoders before their last norm, where these random ones' states would be too faint to learn from.

    Each layer normalises its input, so scaling all that is added to the states scales the states and nothing else.
    """
    for name, weight in encoder.named_parameters():
        if name.endswith(("embedding.weight", "out_proj.weight", "fc2.weight")):
            weight.data *= 32


def _unet(shape: str, text_width: int) -> Any:
    of_family: dict[str, Any] = {} if shape == "sd1" else {"use_linear_projection": True, "attention_head_dim": (2, 4)}
    if shape == "sdxl":
        of_family |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": SIZE_WIDTH,
            "projection_class_embeddings_input_dim": TEXT_WIDTH + 6 * SIZE_WIDTH,
            "transformer_layers_per_block": (1, 2),
        }
    return UNet2DConditionModel(
        sample_size=SIZE // 8,
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=text_width,
        **{"attention_head_dim": 2} | of_family,
    )


def save_text_encoder(encoder: Any, folder: Path) -> None:
    """Under transformers 4's key names, which transformers 5 reads too. The other way round, nothing would match."""
    encoder.float().save_pretrained(folder)  # transformers 5 loads the config's dtype, and diffusers the rest in fp32
    tensors = {
        key if key.startswith(("text_model.", "text_projection.")) else f"text_model.{key}": value
        for key, value in encoder.half().state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
