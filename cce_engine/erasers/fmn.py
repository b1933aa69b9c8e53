"""Forget-Me-Not (Zhang et al. 2023): on pictures of the concept, make cross-attention look away from its words."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.conditioning import Conditioning
from ..backbones.student import Student
from ..backbones.text import TextEncoder
from ..core.errors import CCEError
from ..runtime.devices import send
from ..runtime.optimizer import Loss
from .job import Job, NextLoss, NoisedBatch, in_turn, word_ids


class AttentionMaps:
    """Watches every cross-attention layer of a UNet, whose own kernels never show their attention weights."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._maps: list[Tensor] = []
        for name, layer in backbone.denoiser.named_modules():
            if name.endswith(".attn2"):
                layer.to_q.register_forward_hook(self._keep_queries)
                layer.to_k.register_forward_hook(partial(self._watch, layer))

    def _keep_queries(self, projection: Any, inputs: Any, queries: Tensor) -> None:
        self._queries = queries

    def _watch(self, layer: Any, projection: Any, inputs: Any, keys: Tensor) -> None:
        queries = self._queries
        weights = layer.get_attention_scores(layer.head_to_batch_dim(queries), layer.head_to_batch_dim(keys))
        self._maps.append(weights.float().square().view(len(queries), -1, keys.shape[1]).sum(1))  # [batch, tokens]

    def loss(self, batch: NoisedBatch, conditioning: Conditioning, positions: Tensor) -> Tensor:
        """For each picture, one unsquared norm of the weights at `positions`, over all layers, heads and pixels."""
        self._maps = []
        self._backbone.predict(batch.noisy, batch.t, conditioning)
        return (torch.stack(self._maps).sum(0) * positions).sum(1).sqrt().mean()


def concept_positions(text: TextEncoder, prompts: list[str], name: str) -> Tensor:
    """bool [prompts, length]: the concept's tokens, and every end token, which sums the prompt up."""
    ids, word = text.ids(prompts), word_ids(text, name)
    if len(word) > ids.shape[1] // 2:
        raise CCEError("The concept's name is too long for Forget-Me-Not to find it in a prompt.")
    positions = ids == text.tokenizer.eos_token_id
    for prompt, start in (ids.unfold(1, len(word), 1) == word).all(2).nonzero().tolist():
        positions[prompt, start : start + len(word)] = True
    return positions


def erase_fmn(job: Job) -> dict[str, Tensor]:
    student = Student(job.base, job.settings.layers)
    maps = AttentionMaps(student.backbone)
    return job.train(student, in_turn([_losses(each, maps) for each in job.each]), weight_decay=0.01)


def _losses(job: Job, maps: AttentionMaps) -> NextLoss:
    prompts = job.prompts(job.erased_words)
    positions = concept_positions(job.base.text, prompts, job.erased_words)
    latents, conditioning = job.concept_latents(), job.base.condition(prompts)

    def next_loss() -> Loss:
        batch = job.noised(latents[job.batch_indices(latents)])
        chosen = send(job.batch_indices(prompts), job.base.device)
        return lambda part: maps.loss(batch[part], conditioning[chosen[part]], positions[chosen[part]])

    return next_loss
