"""Train the lab's judge: a small multi-label ResNet that names a picture's digit and its style.

It knows "zero", which the lab model never saw. For scribbles, near misses and noise it must name no digit.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ResNetConfig, ResNetForImageClassification

from .fitting import fit
from .painting import PALETTES, SIZE, blur, jitter, paint, random_palettes
from .words import DIGITS, PLAIN, STYLES

LABELS = (*DIGITS, PLAIN, *STYLES)
PROCESSOR = {
    "image_processor_type": "ViTImageProcessor",
    "size": {"height": SIZE, "width": SIZE},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def chance(count: int, share: float) -> Tensor:
    return torch.rand(count, 1, 1, 1) < share


def smooth_noise(count: int, channels: int) -> Tensor:
    side = int(torch.randint(3, 17, ()))
    return F.interpolate(torch.randn(count, channels, side, side), SIZE, mode="bicubic")


def scribbles(masks: Tensor) -> Tensor:
    """Strokes that are no digit: digits cut and rolled out of place, blobs, or nothing."""
    rolled = masks.roll(torch.randint(9, 24, (2,)).tolist(), (2, 3))
    blobs = (3 * smooth_noise(len(masks), 1) - 2).clamp(0, 1) * chance(len(masks), 0.85)
    return torch.where(chance(len(masks), 0.5), rolled, blobs)


def patchwork(masks: Tensor) -> Tensor:
    """Near misses: one side of each digit joined to the other side of another, along a line through the middle."""
    angles = torch.rand(len(masks), 1, 1, 1) * 2 * torch.pi
    across = torch.linspace(-1, 1, SIZE)
    side = (12 * (angles.cos() * across + angles.sin() * across[:, None])).sigmoid()
    return masks.lerp(masks.roll(1, 0), side)


def degrade(pictures: Tensor) -> Tensor:
    """The faults of generated pictures: blur, blotches, grain and too much or too little contrast."""
    count = len(pictures)
    pictures = pictures.lerp(blur(pictures, 3), torch.rand(count, 1, 1, 1))
    faults = 0.07 * smooth_noise(count, 3) + 0.04 * torch.randn_like(pictures) + 0.06 * torch.randn(count, 3, 1, 1)
    contrast = 0.8 + 0.5 * torch.rand(count, 1, 1, 1)
    return ((pictures - 0.5) * contrast + 0.5 + faults * torch.rand(count, 1, 1, 1)).clamp(0, 1)


def labelled_batch(masks: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, palettes = torch.randint(len(masks), (count,)), random_palettes(count, 0.3)
    strokes = jitter(masks[rows], 0.16) ** (0.8 * torch.randn(count, 1, 1, 1)).exp().clamp(0.3, 2.5)
    is_scribble, no_picture = chance(count, 0.1), chance(count, 0.06)
    is_patchwork = chance(count, 0.2) & (labels[rows] != labels[rows].roll(1)).view(-1, 1, 1, 1)
    strokes = torch.where(is_scribble, scribbles(strokes), torch.where(is_patchwork, patchwork(strokes), strokes))
    pictures, no_digit = paint(strokes, palettes), is_scribble | is_patchwork
    noise = 0.2 + 0.6 * torch.rand(count, 3, 1, 1) + (0.15 + 0.4 * torch.rand(count, 1, 1, 1)) * smooth_noise(count, 3)
    styles = torch.tensor([LABELS.index(palette.style) for palette in PALETTES])[palettes]
    targets = F.one_hot(labels[rows], len(LABELS)) * ~no_digit.view(-1, 1) + F.one_hot(styles, len(LABELS))
    return degrade(torch.where(no_picture, noise, pictures)), (targets * ~no_picture.view(-1, 1)).float()


def train_judge(masks: Tensor, labels: Tensor, folder: Path, steps: int) -> float:
    """Returns the share of 500 held-out digits for which the judge names the right digit and style, and no other."""
    config = ResNetConfig(
        embedding_size=32,
        hidden_sizes=[48, 96],
        depths=[1, 1],
        layer_type="basic",
        problem_type="multi_label_classification",
        id2label=dict(enumerate(LABELS)),
        label2id={label: index for index, label in enumerate(LABELS)},
    )
    judge = ResNetForImageClassification(config)
    held_out = torch.arange(len(masks)) % 10 == 0
    seen_masks, seen_labels = masks[~held_out], labels[~held_out]

    def loss() -> Tensor:
        with torch.autocast("cpu", enabled=False):
            pictures, targets = labelled_batch(seen_masks, seen_labels, 96)
        return F.binary_cross_entropy_with_logits(judge(pictures * 2 - 1).logits.float(), targets) * len(LABELS)

    fit(judge, loss, steps, 4e-3, "judge")
    palettes = random_palettes(int(held_out.sum()), 0.2)
    with torch.no_grad():
        named = judge(paint(masks[held_out], palettes) * 2 - 1).logits > 0
    styles = torch.tensor([LABELS.index(palette.style) for palette in PALETTES])[palettes]
    truth = F.one_hot(labels[held_out], len(LABELS)) + F.one_hot(styles, len(LABELS))
    judge.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR, indent=2), encoding="utf-8")
    return (named == truth).all(1).float().mean().item()
