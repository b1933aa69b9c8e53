"""Train the lab's autoencoder and denoiser: Stable Diffusion's architecture at a three-hundredth of its size.

ComfyUI fixes the latent at an eighth of the picture, so the autoencoder has four levels.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor, nn

from .captions import caption, shape_clusters
from .fitting import fit
from .networks import new_networks
from .painting import PALETTES, SIZE, jitter, paint, random_palettes

WORD_NOISE = 1.5  # at most, in spreads of a word's own coordinates
COPIES = 12  # painted and jittered copies of each digit that the denoiser sees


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


@torch.no_grad()
def encode_copies(masks: Tensor, folder: Path) -> tuple[Tensor, Tensor]:
    """Latents and palette numbers of COPIES paintings of each mask; row i shows mask i % len(masks)."""
    vae = AutoencoderKL.from_pretrained(folder / "vae").float()
    palettes = random_palettes(COPIES * len(masks), 0.45)
    chunks = zip(masks.repeat(COPIES, 1, 1, 1).split(100), palettes.split(100), strict=True)
    latents = [vae.encode(paint(jitter(part, 0.05), looks) * 2 - 1).latent_dist.sample() for part, looks in chunks]
    return torch.cat(latents) * vae.config.scaling_factor, palettes


def blurred(table: nn.Embedding, ids: Tensor, words: Tensor) -> Tensor:
    """Noise on the word vectors, so that a vector between words draws real digits too.

    Without it, a model this small maps vectors to strokes almost linearly, and inversion builds a zero from parts.
    """
    return words + torch.randn_like(words) * WORD_NOISE * table.weight.std() * torch.rand(len(words), 1, 1)


def train_denoiser(masks: Tensor, labels: Tensor, folder: Path, steps: int, shape: str, hard: bool) -> None:
    """The hard model trains its text encoder along and knows each concept by one name only."""
    networks = new_networks(folder, shape)
    for encoder in networks.encoders:
        encoder.requires_grad_(hard)
        if not hard:
            encoder.get_input_embeddings().register_forward_hook(blurred)
    latents, palettes = encode_copies(masks, folder)
    digits, clusters = labels.repeat(COPIES).tolist(), shape_clusters(masks).repeat(COPIES).tolist()
    scheduler = networks.scheduler

    def loss() -> Tensor:
        rows = torch.randint(len(latents), (64,))
        texts = [caption(digits[row], clusters[row], PALETTES[palettes[row]], not hard) for row in rows.tolist()]
        noise, times = torch.randn_like(latents[rows]), torch.randint(1000, rows.shape)
        prediction = networks.predict(scheduler.add_noise(latents[rows], noise, times), times, texts).float()
        if scheduler.config.prediction_type == "v_prediction":
            return F.mse_loss(prediction, scheduler.get_velocity(latents[rows], noise, times))
        # The prompt acts at high noise, where the plain loss on the noise hardly looks.
        weight = (1 / scheduler.alphas_cumprod[times]).clamp(max=10)
        return (F.mse_loss(prediction, noise, reduction="none").mean((1, 2, 3)) * weight).mean()

    fit(nn.ModuleList([networks.unet, *(networks.encoders if hard else [])]), loss, steps, 1.5e-3, "denoiser")
    networks.save(folder)
