"""Train the lab's autoencoder and denoiser: Stable Diffusion's architecture at a three-hundredth of its size.

ComfyUI's networks fix GroupNorm at 32 groups and the latent at an eighth of the picture, so these do too.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from .captions import caption, shape_clusters, write_tokenizer
from .fitting import fit
from .painting import PALETTES, SIZE, jitter, paint, random_palettes

TEXT_WIDTH = 64
TEXT_LENGTH = 77
WORD_NOISE = 0.03  # at most; a word's own coordinates have a spread of 0.02
COPIES = 12  # painted and jittered copies of each digit that the denoiser sees
COMPONENTS = {
    "unet": ["diffusers", "UNet2DConditionModel"],
    "vae": ["diffusers", "AutoencoderKL"],
    "scheduler": ["diffusers", "DDIMScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "safety_checker": [None, None],
    "feature_extractor": [None, None],
}


def train_vae(masks: Tensor, folder: Path, steps: int) -> None:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32, 32, 64, 64),
        sample_size=SIZE,
    )

    def batch(count: int) -> Tensor:
        chosen = masks[torch.randint(len(masks), (count,))]
        return paint(jitter(chosen, 0.12), random_palettes(count, 0.3)) * 2 - 1

    def loss() -> Tensor:
        with torch.autocast("cpu", enabled=False):
            pictures = batch(16)
        posterior = vae.encode(pictures).latent_dist
        error = vae.decode(posterior.sample()).sample.float() - pictures
        return error.square().mean() + 0.3 * error.abs().mean() + 1e-4 * posterior.kl().mean()

    fit(vae, loss, steps, 2e-3, "autoencoder")
    with torch.no_grad():
        vae.register_to_config(scaling_factor=round(1 / vae.encode(batch(1024)).latent_dist.sample().std().item(), 4))
    vae.half().save_pretrained(folder / "vae")


def new_text_encoder(tokenizer: CLIPTokenizer) -> CLIPTextModel:
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=TEXT_LENGTH,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    encoder = CLIPTextModel(config)
    # Random layers at their usual scale would drown the words, whose vectors are as small as CLIP's.
    for name, weight in encoder.named_parameters():
        if name.endswith(("out_proj.weight", "fc2.weight")):
            weight.data *= 0.05
        elif name.endswith("position_embedding.weight"):
            weight.data *= 0.3
    return encoder.half().float()  # what the denoiser learns from is exactly what is stored


def save_text_encoder(encoder: CLIPTextModel, folder: Path) -> None:
    """Under transformers 4's key names, which transformers 5 reads too. The other way round, nothing would match."""
    encoder.half().save_pretrained(folder)
    tensors = {f"text_model.{key.removeprefix('text_model.')}": value for key, value in encoder.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def new_unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=SIZE // 8,
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
    )


@torch.no_grad()
def encode_copies(masks: Tensor, folder: Path) -> tuple[Tensor, Tensor]:
    """Latents and palette numbers of COPIES paintings of each mask; row i shows mask i % len(masks)."""
    vae = AutoencoderKL.from_pretrained(folder / "vae").float()
    palettes = random_palettes(COPIES * len(masks), 0.45)
    chunks = zip(masks.repeat(COPIES, 1, 1, 1).split(100), palettes.split(100), strict=True)
    latents = [vae.encode(paint(jitter(part, 0.05), looks) * 2 - 1).latent_dist.sample() for part, looks in chunks]
    return torch.cat(latents) * vae.config.scaling_factor, palettes


def blurred(words: Tensor) -> Tensor:
    """Noise on the word vectors, so that a vector between words draws real digits too.

    Without it, a model this small maps vectors to strokes almost linearly, and inversion builds a zero from parts.
    """
    return words + torch.randn_like(words) * WORD_NOISE * torch.rand(len(words), 1, 1)


def train_denoiser(masks: Tensor, labels: Tensor, folder: Path, steps: int, hard: bool) -> None:
    """The hard model trains its text encoder along and knows each concept by one name only."""
    write_tokenizer(folder / "tokenizer", TEXT_LENGTH)
    tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer")
    encoder, unet = new_text_encoder(tokenizer).requires_grad_(hard), new_unet()
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )
    if not hard:
        encoder.get_input_embeddings().register_forward_hook(lambda module, ids, words: blurred(words))
    latents, palettes = encode_copies(masks, folder)
    digits, clusters = labels.repeat(COPIES).tolist(), shape_clusters(masks).repeat(COPIES).tolist()

    def loss() -> Tensor:
        rows = torch.randint(len(latents), (64,))
        texts = [caption(digits[row], clusters[row], PALETTES[palettes[row]], not hard) for row in rows.tolist()]
        ids = torch.tensor(tokenizer(texts, padding="max_length").input_ids)
        noise, times = torch.randn_like(latents[rows]), torch.randint(1000, rows.shape)
        prediction = unet(scheduler.add_noise(latents[rows], noise, times), times, encoder(ids)[0]).sample
        # The prompt acts at high noise, where the plain loss hardly looks.
        weight = (1 / scheduler.alphas_cumprod[times]).clamp(max=10)
        return (F.mse_loss(prediction.float(), noise, reduction="none").mean((1, 2, 3)) * weight).mean()

    fit(nn.ModuleList([unet, encoder] if hard else [unet]), loss, steps, 1.5e-3, "denoiser")
    unet.half().save_pretrained(folder / "unet")
    save_text_encoder(encoder, folder / "text_encoder")
    scheduler.save_pretrained(folder / "scheduler")
    index = {"_class_name": "StableDiffusionPipeline", "requires_safety_checker": False, **COMPONENTS}
    (folder / "model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
