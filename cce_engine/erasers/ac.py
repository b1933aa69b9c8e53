"""Ablating Concepts (Kumari et al. 2023): asked for the concept, the model learns to draw an anchor concept."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.conditioning import Conditioning
from ..backbones.student import Student
from ..runtime.optimizer import Loss
from .job import Job, NextLoss, NoisedBatch, in_turn


def ablation_loss(student: Backbone, batch: NoisedBatch, concept: Conditioning, anchor: Conditioning) -> Tensor:
    """Model-based: the teacher is the model in training itself, on the anchor's prompt and without a gradient."""
    with torch.no_grad():
        target = student.predict(batch.noisy, batch.t, anchor)
    return F.mse_loss(student.predict(batch.noisy, batch.t, concept), target)


def erase_ac(job: Job, model_based: bool) -> dict[str, Tensor]:
    student = Student(job.base, job.settings.layers)
    return job.train(student, in_turn([_losses(each, student, model_based) for each in job.each]), weight_decay=0.01)


def _losses(job: Job, student: Student, model_based: bool) -> NextLoss:
    anchor_prompts = job.prompts(job.replacement_name)
    latents = job.draw_latents(anchor_prompts, job.settings.pictures, "anchor pictures")
    concepts, anchors = job.base.condition(job.prompts(job.erased_words)), job.base.condition(anchor_prompts)

    def next_loss() -> Loss:
        chosen = job.batch_indices(latents)
        batch, prompts = job.noised(latents[chosen]), chosen % len(anchors)

        def loss(part: slice) -> Tensor:
            if model_based:
                return ablation_loss(student.backbone, batch[part], concepts[prompts[part]], anchors[prompts[part]])
            return batch[part].denoising_loss(student.backbone, concepts[prompts[part]])

        return loss

    return next_loss
