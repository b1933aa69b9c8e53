"""Ablating Concepts (Kumari et al. 2023): asked for the concept, the model learns to draw an anchor concept."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Model
from ..runtime.optimizer import Loss
from .job import Job, Noised
from .tuning import Student, is_text_projection


def ablation_loss(student: Model, batch: Noised, concept: Tensor, anchor: Tensor) -> Tensor:
    """Model-based: the teacher is the model in training itself, on the anchor's prompt and without a gradient."""
    with torch.no_grad():
        target = student.predict_noise(batch.noisy, batch.timesteps, anchor)
    return F.mse_loss(student.predict_noise(batch.noisy, batch.timesteps, concept), target)


def erase_ac(job: Job, model_based: bool) -> dict[str, Tensor]:
    student, anchor_prompts = Student(job.model, is_text_projection), job.prompts(job.stand_in)
    latents = job.drawn(anchor_prompts, job.tuning.pictures, "anchor pictures")
    concepts, anchors = job.model.text.encode(job.prompts(job.concept)), job.model.text.encode(anchor_prompts)

    def next_loss() -> Loss:
        rows = job.pick(latents)
        batch, prompts = job.noised(latents[rows]), rows % len(anchors)

        def loss(start: int, end: int) -> Tensor:
            part, chosen = batch[start:end], prompts[start:end]
            if model_based:
                return ablation_loss(student.model, part, concepts[chosen], anchors[chosen])
            return part.denoising_loss(student.model, concepts[chosen])

        return loss

    return student.train(next_loss, job, weight_decay=0.01)
