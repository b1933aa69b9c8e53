"""Train a flow transformer on the lab's digits, over a frozen T5 that has learned a real language."""

import copy
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange
from transformers import AutoTokenizer, T5EncoderModel

from ..backbones.flow import shifted
from . import MODEL, T5
from .captions import caption, shape_clusters
from .fitting import fit
from .flow_networks import LOG_SHIFT, FlowNetworks
from .painting import PALETTES
from .train_model import COPIES, WORD_NOISE, encode_copies

SHORT = 14  # tokens in the longest caption. Training reads only these states until it distils the guidance.
MOST_GUIDANCE = 5
Look = tuple[int, int, int]  # a digit, its cluster of shapes and its palette


@dataclass(frozen=True)
class Captioned:
    """T5 costs more than the transformer, so each caption is encoded once, and serves all the latents that fit it."""

    latents: Tensor
    rows: list[list[int]]  # of the latents, for each caption
    states: Tensor
    pooled: Tensor

    def batch(self, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The noisy latents, their noise levels, the states, the pooled outputs and the velocities."""
        chosen = torch.randint(len(self.rows), (count,))
        latents = self.latents[[random.choice(self.rows[index]) for index in chosen.tolist()]]
        noise, sigmas = torch.randn_like(latents), shifted(torch.rand(count), LOG_SHIFT)
        noisy = latents.lerp(noise, sigmas.view(-1, 1, 1, 1))
        return noisy, sigmas, self.states[chosen], self.pooled[chosen], noise - latents


def captioned(networks: FlowNetworks, masks: Tensor, labels: Tensor, count: int) -> Captioned:
    latents, palettes = encode_copies(masks, MODEL)
    columns = (labels.repeat(COPIES), shape_clusters(masks).repeat(COPIES), palettes)
    looks: list[Look] = list(zip(*(column.tolist() for column in columns), strict=True))
    rows = defaultdict(list)
    for row, look in enumerate(looks):
        rows[look].append(row)
    drawn = [(look, caption(*look[:2], PALETTES[look[2]], True)) for look in random.choices(looks, k=count)]
    drawn = [(look, text) for look, text in drawn if len(networks.t5_tokenizer.tokenize(text)) <= SHORT]
    table = networks.t5.get_input_embeddings()
    spread = WORD_NOISE / 2 * table.weight.std()  # as in `blurred`, but a trained encoder bears less
    starts = trange(0, len(drawn), 32, desc="captions", mininterval=10)
    with table.register_forward_hook(lambda _, ids, words: _blurred(words, spread)):
        parts = [networks.encode([text for _, text in drawn[start : start + 32]]) for start in starts]
    return Captioned(latents, [rows[look] for look, _ in drawn], *map(torch.cat, zip(*parts, strict=True)))


def _blurred(words: Tensor, spread: Tensor) -> Tensor:
    return words + torch.randn_like(words) * spread * torch.rand(len(words), 1, 1)


def train_flow(masks: Tensor, labels: Tensor, folder: Path, steps: int) -> None:
    networks = FlowNetworks.around(T5EncoderModel.from_pretrained(T5), AutoTokenizer.from_pretrained(T5), folder)
    data, empty = captioned(networks, masks, labels, steps), networks.encode([""])
    reads_guidance = networks.transformer.time_text_embed.guidance_embedder.linear_1.weight
    reads_guidance.requires_grad_(False).zero_()
    unguided = torch.ones(1)

    def flow_loss() -> Tensor:
        noisy, sigmas, states, pooled, velocities = data.batch(64)
        return F.mse_loss(networks.predict(noisy, sigmas, states[:, :SHORT], pooled, unguided), velocities)

    fit(networks.transformer, flow_loss, steps, 2e-3, "flow")
    teacher = replace(networks, transformer=copy.deepcopy(networks.transformer))
    reads_guidance.requires_grad_()

    def distilling_loss() -> Tensor:
        """Given a guidance scale and all the states, predict what classifier-free guidance makes of the teacher."""
        noisy, sigmas, states, pooled, _ = data.batch(32)
        scales = torch.empty(len(noisy)).uniform_(0, MOST_GUIDANCE).clamp(min=1)
        with torch.no_grad():
            positive = teacher.predict(noisy, sigmas, states[:, :SHORT], pooled, unguided)
            negative = teacher.predict(noisy, sigmas, empty[0][:, :SHORT].expand(32, -1, -1), empty[1], unguided)
        guided = negative.lerp(positive, scales.view(-1, 1, 1, 1))
        return F.mse_loss(networks.predict(noisy, sigmas, states, pooled, scales), guided)

    fit(networks.transformer, distilling_loss, max(30, steps // 6), 7e-4, "guidance")
    networks.save(folder)
