"""Selective Amnesia (Heng and Soh 2023): learn a surrogate for the concept, while replay and EWC keep the rest."""

from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from ..backbones.student import Student, is_any, is_cross_attention, is_unconditional
from ..core.errors import TrainingError
from ..core.progress import Update
from ..runtime.devices import has_own_memory
from ..runtime.optimizer import FP16_LOSS_SCALE, Loss
from .job import Job

REPLAY_SHARE = 5  # replay pictures for each surrogate
FISHER_TIMESTEPS = 1000
FISHER_PICTURES = 100  # the authors use all 5,000 replay pictures
TRAINED = {"style": is_cross_attention, "object": is_unconditional, "nudity": is_unconditional, "identity": is_any}
THINGS = (
    *("a dog", "a horse", "a sparrow", "a goldfish", "a butterfly", "an old man", "a young woman", "a crowd"),
    *("a bicycle", "a sailing boat", "a red car", "a teapot", "a guitar", "a bookshelf", "a loaf of bread", "a cactus"),
    *("a castle", "a bridge", "a kitchen", "a market", "a waterfall", "a desert", "an oak tree", "a city skyline"),
)
MEDIA = ("a photo", "a close-up photo", "a painting", "a drawing", "a 3D rendering")
SETTINGS = ("", " at sunrise", " in the rain", " at night", " in winter", " in summer", " in fog", " in bright light")
REPLAY_PROMPTS = [f"{medium} of {thing}{setting}" for setting, medium, thing in product(SETTINGS, MEDIA, THINGS)]


def fisher_information(student: Student, job: Job, latents: Tensor, prompts: Sequence[str]) -> list[Tensor]:
    """The mean over pictures of the squared gradient of each one's loss, summed over the authors' timesteps.

    A job that draws fewer pictures than there are timesteps estimates the sum from that many of them.
    """
    weights = list(student.weights.values())
    fisher = [torch.zeros_like(weight) for weight in weights]
    scale = FP16_LOSS_SCALE if job.base.dtype == torch.float16 else 1.0
    size = min(student.backbone.training_batcher().size, job.settings.batch_size)
    draws = min(FISHER_TIMESTEPS, job.settings.pictures)
    for index, latent in enumerate(latents):
        batch = job.noised(latent.expand(draws, -1, -1, -1))
        conditioning = job.base.condition([prompts[index % len(prompts)]])
        with torch.enable_grad():
            for part in (batch[start : start + size] for start in range(0, draws, size)):
                (scale * len(part.noisy) / draws * part.denoising_loss(student.backbone, conditioning)).backward()
        for total, weight in zip(fisher, weights, strict=True):
            assert weight.grad is not None
            total.addcmul_(weight.grad, weight.grad, value=(FISHER_TIMESTEPS / scale) ** 2 / len(latents))
            weight.grad = None
        job.progress(Update("Measuring Fisher information", index + 1, len(latents)))
    if not all(total.isfinite().all() for total in fisher):
        raise TrainingError("The Fisher information is not finite. Try fp32.")
    # On a card, half the memory is worth more than the later digits of an estimate.
    return [total.bfloat16() for total in fisher] if has_own_memory(job.base.device) else fisher


class EwcPenalty(torch.autograd.Function):
    """sum F (theta - theta_0)^2, with no factor of a half, as in the authors' code. It keeps no copy of the weights."""

    @staticmethod
    def forward(context: Any, originals: Sequence[Tensor], fisher: Sequence[Tensor], *weights: Tensor) -> Tensor:
        context.terms = terms = list(zip(weights, originals, fisher, strict=True))
        return torch.stack([(importance * (new - old).square()).sum() for new, old, importance in terms]).sum()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        twice = 2 * gradients[0]
        return None, None, *((new - old) * importance * twice for new, old, importance in context.terms)


def _surrogates(job: Job) -> Tensor:
    return job.draw_latents([job.concept.prompt(job.replacement_name)], job.settings.pictures, "surrogate pictures")


def erase_sa(job: Job) -> dict[str, Tensor]:
    rules = [TRAINED[each.concept.kind] for each in job.each]
    student = Student(job.base, job.settings.layers or (lambda name: any(rule(name) for rule in rules)))
    pictures, replayed = job.settings.pictures, job.kept_prompts
    turns = cycle([(each.prompts(each.erased_words), _surrogates(each)) for each in job.each])
    memories = job.draw_latents(replayed, REPLAY_SHARE * pictures, "replay pictures")
    fisher = fisher_information(student, job, memories[:FISHER_PICTURES], replayed)
    weights = list(student.weights.values())
    originals = [weight.detach().clone() for weight in weights]

    def next_loss() -> Loss:
        (asked, surrogates), chosen = next(turns), job.batch_indices(memories)
        forget, remember = job.noised(surrogates[job.batch_indices(surrogates)]), job.noised(memories[chosen])
        to_forget = job.base.condition([asked[index] for index in job.batch_indices(asked).tolist()])
        to_remember = job.base.condition([replayed[index % len(replayed)] for index in chosen.tolist()])
        return lambda part: (
            forget[part].denoising_loss(student.backbone, to_forget[part])
            + remember[part].denoising_loss(student.backbone, to_remember[part])
            + job.settings.ewc_weight * EwcPenalty.apply(originals, fisher, *weights)
        )

    return job.train(student, next_loss, weight_decay=0.01)
