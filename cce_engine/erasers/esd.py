"""Erased Stable Diffusion (Gandikota et al. 2023): teach the model to guide away from a concept when asked for it."""

from collections.abc import Callable
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Model
from ..runtime.optimizer import Loss
from ..sampling.pipeline import Sampling, guarded_denoiser, trajectory
from .job import Job
from .tuning import Student

NEGATIVE_GUIDANCE = 1.0  # eta
START_GUIDANCE = 3.0


def esd_loss(teacher: Model, student: Model, noisy: Tensor, timesteps: Tensor, states: Tensor) -> Tensor:
    """The target is e0(empty) - eta (e0(concept) - e0(empty)), from the frozen model."""
    with torch.no_grad():
        u, c = teacher.predict_each(noisy, timesteps, teacher.text.encode([""]), states)
    return F.mse_loss(student.predict_noise(noisy, timesteps, states), u - NEGATIVE_GUIDANCE * (c - u))


def erase_esd(job: Job, is_trained: Callable[[str], bool]) -> dict[str, Tensor]:
    model, student = job.model, Student(job.model, is_trained)
    sampling = Sampling(min(10, job.sampling.steps) if model.is_lab else job.sampling.steps, START_GUIDANCE)
    # The published method stops anywhere on the student's own path. The lab model settles its picture in the first
    # steps, and the student's path soon leaves the concept, so there it stops early and takes both paths in turn.
    walkers = cycle([student.model, model] if model.is_lab else [student.model])
    stops = (sampling.steps + 1) // 2 if model.is_lab else sampling.steps
    # CLIP carries a word's meaning from one sentence to another; the lab's text encoder does so less well.
    prompts = model.text.encode(job.prompts(job.concept) if model.is_lab else [job.concept.name])

    @torch.no_grad()
    def next_loss() -> Loss:
        states = prompts[job.pick(prompts)]
        noise = torch.randn((len(states), *model.latent_shape), generator=job.generator).to(model.device)
        path = trajectory(model, guarded_denoiser(next(walkers), states, sampling), noise, sampling.steps)
        noisy, timestep = next(islice(path, int(torch.randint(stops, (), generator=job.generator)), None))
        return lambda start, end: esd_loss(model, student.model, noisy[start:end], timestep, states[start:end])

    return student.train(next_loss, job, weight_decay=0)
