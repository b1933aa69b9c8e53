"""Erased Stable Diffusion (Gandikota et al. 2023): teach the model to guide away from a concept when asked for it."""

from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from ..concepts import Concept
from ..descent import Loss, pick
from ..models.model import Model
from ..progress import Progress
from ..sampling import Sampling, guarded_denoiser, trajectory
from ..templates import fill
from .tuning import Student, Tuning, is_cross_attention, is_unconditional

PUBLISHED = Tuning(steps=1000, learning_rate=1e-5, batch_size=1)
LAB = {"esd-x": Tuning(100, 2e-4, 16), "esd-u": Tuning(200, 2e-4, 16)}
NEGATIVE_GUIDANCE = 1.0  # eta
START_GUIDANCE = 3.0


def default_tuning(method: str, model: Model) -> Tuning:
    return LAB[method] if model.is_lab else PUBLISHED


def esd_loss(teacher: Model, student: Model, noisy: Tensor, timesteps: Tensor, states: Tensor) -> Tensor:
    """The target is e0(empty) - eta (e0(concept) - e0(empty)), from the frozen model."""
    with torch.no_grad():
        u, c = teacher.predict_each(noisy, timesteps, teacher.text.encode([""]), states)
    return F.mse_loss(student.predict_noise(noisy, timesteps, states), u - NEGATIVE_GUIDANCE * (c - u))


def erase_esd(
    model: Model, concept: Concept, method: str, tuning: Tuning, seed: int, progress: Progress
) -> dict[str, Tensor]:
    student = Student(model, is_cross_attention if method == "esd-x" else is_unconditional)
    generator = torch.Generator().manual_seed(seed)
    sampling = Sampling(10 if model.is_lab else 50, START_GUIDANCE)
    # The published method noises along the student's own path. On the lab model that path soon leaves the concept,
    # and the erasure stalls, so there it follows the frozen model, as the authors' later code does.
    walker = model if model.is_lab else student.model
    # CLIP carries a word's meaning from one sentence to another; the lab's text encoder does so less well.
    templates = ("{}", *concept.templates(is_lab=True)) if model.is_lab else ("{}",)
    prompts = model.text.encode([fill(template, concept.name) for template in templates])

    @torch.no_grad()
    def next_loss() -> Loss:
        states = prompts[pick(prompts, tuning.batch_size, generator)]
        noise = torch.randn((tuning.batch_size, *model.latent_shape), generator=generator).to(model.device)
        path = trajectory(model, guarded_denoiser(walker, states, sampling), noise, sampling.steps)
        noisy, timestep = next(islice(path, int(torch.randint(sampling.steps, (), generator=generator)), None))
        return lambda start, end: esd_loss(model, student.model, noisy[start:end], timestep, states[start:end])

    return student.train(next_loss, tuning, progress)
