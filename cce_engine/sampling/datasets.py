"""Example pictures as latents, encoded once for all the training that uses them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..core.concepts import EXAMPLE_COUNTS, Concept
from ..core.progress import Progress, Update, silent
from ..core.seeds import seeds_for
from ..files.examples import Examples
from ..files.pictures import resized
from .pipeline import Pipeline


@dataclass(frozen=True)
class Dataset:
    moments: Tensor  # [n, 2, channels, side, side]: keeping the spread too loses none of the VAE's sampling
    captions: tuple[str, ...]  # none at all, or one for each picture, empty where it has none
    templates: Sequence[str]  # the prompts for pictures without a caption, with {} for the concept

    @property
    def means(self) -> Tensor:
        return self.moments[:, 0]


def encode_examples(
    backbone: Backbone, examples: Examples, templates: Sequence[str], progress: Progress = silent
) -> Dataset:
    moments = []
    for pictures in examples.batches(backbone.vae_batch_size):
        moments.append(backbone.encode(resized(pictures, backbone.resolution)).cpu())
        progress(Update("Encoding the examples", sum(map(len, moments)), len(examples)))
    return Dataset(torch.cat(moments), examples.captions, templates)


def draw_examples(
    base: Pipeline, concept: Concept, seed: int, progress: Progress, count: int | None = None, purpose: str = "examples"
) -> Examples:
    """Pictures of the concept from the model before its erasure, for users who bring none."""
    seeds = seeds_for(purpose, seed, count or EXAMPLE_COUNTS[concept.kind])
    return Examples.of(base.draw(concept.prompt(), seeds, progress=progress, phase="Drawing examples"))
