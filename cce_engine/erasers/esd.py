"""Erased Stable Diffusion (Gandikota et al. 2023): teach the model to guide away from a concept when asked for it."""

import math
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.conditioning import Conditioning
from ..backbones.student import Student
from ..defences.defence import guided
from ..runtime.devices import send
from ..runtime.optimizer import Loss
from ..sampling.pipeline import Pipeline, Sampler
from .job import Job

NEGATIVE_GUIDANCE = 1.0  # eta
START_GUIDANCE = 3.0


def esd_loss(teacher: Backbone, student: Backbone, noisy: Tensor, t: Tensor, concept: Conditioning) -> Tensor:
    """The target is e0(empty) - eta (e0(concept) - e0(empty)), from the frozen model."""
    with torch.no_grad():
        empty, named = teacher.predict_each(noisy, t, teacher.condition([""]), concept)
    scale = teacher.process.plain_weight(t).sqrt().view(-1, 1, 1, 1)
    return F.mse_loss(scale * student.predict(noisy, t, concept), scale * guided(empty, named, -NEGATIVE_GUIDANCE))


def erase_esd(job: Job) -> dict[str, Tensor]:
    base, settings, student = job.base, job.settings, Student(job.base, job.settings.layers)
    is_distilled = base.checkpoint.architecture.family.is_distilled
    sampler = Sampler(settings.sampling_steps, None if is_distilled else START_GUIDANCE)
    backbones = [student.backbone, base] if settings.alternates_teacher else [student.backbone]
    pipelines = cycle(Pipeline(backbone, sampler) for backbone in backbones)
    trained_steps = math.ceil(settings.trajectory_share * sampler.steps)
    prompts = base.condition([prompt for each in job.each for prompt in each.erased_prompts(each.erased_words)])

    @torch.no_grad()
    def next_loss() -> Loss:
        concept = prompts[job.batch_indices(prompts)]
        noise = send(torch.randn((len(concept), *base.latent_shape), generator=job.generator), base.device)
        step = int(torch.randint(trained_steps, (), generator=job.generator))
        noisy, t = next(islice(next(pipelines).trajectory(concept, noise), step, None))
        return lambda part: esd_loss(base, student.backbone, noisy[part], t, concept[part])

    return job.train(student, next_loss, weight_decay=0)
