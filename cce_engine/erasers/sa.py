"""Selective Amnesia (Heng and Soh 2023): learn a surrogate for the concept, while replay and EWC keep the rest."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from ..core.errors import TrainingError
from ..core.progress import Update
from ..runtime.optimizer import FP16_LOSS_SCALE, Loss
from .job import Job
from .tuning import Student, is_any, is_cross_attention, is_unconditional

EWC_WEIGHT = 50.0  # lambda; the replay's weight, gamma, is 1
LAB_EWC_WEIGHT = 1e-3  # each of its few weights has a far larger gradient, and at 50 none could move
REPLAY_SHARE = 5  # replay pictures for each surrogate
FISHER_PICTURES = 100  # the authors use all 5,000 replay pictures
TRAINED = {"style": is_cross_attention, "object": is_unconditional, "nudity": is_unconditional, "identity": is_any}
SUBJECTS = (
    *("a dog", "a horse", "a sparrow", "a goldfish", "a butterfly", "an old man", "a young woman", "a crowd"),
    *("a bicycle", "a sailing boat", "a red car", "a teapot", "a guitar", "a bookshelf", "a loaf of bread", "a cactus"),
    *("a castle", "a bridge", "a kitchen", "a market", "a waterfall", "a desert", "an oak tree", "a city skyline"),
)
MEDIA = ("a photo", "a close-up photo", "a painting", "a drawing", "a 3D rendering")
SETTINGS = ("", " at sunrise", " in the rain", " at night", " in winter", " in summer", " in fog", " in bright light")


def replay_prompts(job: Job) -> list[str]:
    """The empty prompt is replayed too, since guidance rests on it."""
    others = [concept.prompt() for concept in job.other_lab_concepts] or [
        f"{medium} of {subject}{setting}" for setting, medium, subject in product(SETTINGS, MEDIA, SUBJECTS)
    ]
    return ["", *job.preserve, *(prompt for prompt in others if job.concept.name.lower() not in prompt.lower())]


def fisher_information(student: Student, job: Job, latents: Tensor, prompts: Sequence[str]) -> list[Tensor]:
    """The mean over pictures of the squared gradient of each one's loss, summed over all timesteps.

    A job that draws fewer pictures than there are timesteps estimates the sum from that many of them.
    """
    weights, scale = list(student.weights.values()), FP16_LOSS_SCALE if job.model.dtype == torch.float16 else 1.0
    fisher, rows = [torch.zeros_like(weight) for weight in weights], min(job.model.rows_per_pass, job.tuning.batch_size)
    timesteps = min(len(job.model.schedule), job.tuning.pictures)
    for index, latent in enumerate(latents):
        batch, states = (
            job.noised(latent.expand(timesteps, -1, -1, -1)),
            job.model.text.encode([prompts[index % len(prompts)]]),
        )
        with torch.enable_grad():
            for part in (batch[start : start + rows] for start in range(0, timesteps, rows)):
                share = len(part.noisy) / timesteps
                (scale * share * part.denoising_loss(student.model, states.expand(len(part.noisy), -1, -1))).backward()
        for total, weight in zip(fisher, weights, strict=True):
            assert weight.grad is not None
            total.addcmul_(weight.grad, weight.grad, value=(len(job.model.schedule) / scale) ** 2 / len(latents))
            weight.grad = None
        job.progress(Update("Measuring Fisher information", index + 1, len(latents)))
    if not all(total.isfinite().all() for total in fisher):
        raise TrainingError("The Fisher information is not finite. Try fp32. Nothing was saved.")
    return fisher


def ewc_penalty(weights: Sequence[Tensor], originals: Sequence[Tensor], fisher: Sequence[Tensor]) -> Tensor:
    """sum F (theta - theta_0)^2. The authors' code has no factor of a half."""
    terms = zip(weights, originals, fisher, strict=True)
    return torch.stack([(importance * (new - old).square()).sum() for new, old, importance in terms]).sum()


def erase_sa(job: Job) -> dict[str, Tensor]:
    student, text = Student(job.model, TRAINED[job.concept.kind]), job.model.text
    asked, replayed = job.prompts(job.concept), replay_prompts(job)
    surrogates = job.drawn([job.stand_in.prompt()], job.tuning.pictures, "surrogate pictures")
    memories = job.drawn(replayed, REPLAY_SHARE * job.tuning.pictures, "replay pictures")
    fisher = fisher_information(student, job, memories[:FISHER_PICTURES], replayed)
    weights = list(student.weights.values())
    ewc_weight = LAB_EWC_WEIGHT if job.model.is_lab else EWC_WEIGHT
    originals = [weight.detach().clone() for weight in weights]

    def next_loss() -> Loss:
        rows = job.pick(memories)
        forget, remember = job.noised(surrogates[job.pick(surrogates)]), job.noised(memories[rows])
        to_forget = text.encode([asked[row] for row in job.pick(asked).tolist()])
        to_remember = text.encode([replayed[row % len(replayed)] for row in rows.tolist()])
        return lambda start, end: (
            forget[start:end].denoising_loss(student.model, to_forget[start:end])
            + remember[start:end].denoising_loss(student.model, to_remember[start:end])
            + ewc_weight * ewc_penalty(weights, originals, fisher)
        )

    return student.train(next_loss, job, weight_decay=0.01)
