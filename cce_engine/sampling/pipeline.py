"""Drawing pictures: DDIM with classifier-free guidance, under the model's guard."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..backbones.backbone import Model
from ..core.errors import require_range
from ..core.progress import Progress, Update, silent
from ..defences.defence import NegativePrompt, SafeLatentDiffusion, SafetyRun, guided, require_guard_acts
from ..files.embeddings import Embedding
from ..runtime.devices import Splitter

PAPER_GUIDANCE = 7.5
PAPER_STEPS = 50
LAB_STEPS = 20

# (step, noisy latents, timestep) -> the noise to take away
Denoiser = Callable[[int, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Sampling:
    steps: int
    guidance: float = PAPER_GUIDANCE

    def __post_init__(self) -> None:
        require_range("The number of sampling steps", self.steps, 1, 1000)
        require_range("The guidance scale", self.guidance, 0, 100)

    @staticmethod
    def of(model: Model, steps: int | None = None, guidance: float = PAPER_GUIDANCE) -> "Sampling":
        return Sampling((LAB_STEPS if model.is_lab else PAPER_STEPS) if steps is None else steps, guidance)


def starting_noise(model: Model, seeds: Sequence[int]) -> Tensor:
    """One generator a picture, on the CPU: a seed gives the same start in any batch and on any device."""
    draws = [torch.randn(model.latent_shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    return torch.stack(draws).to(model.device)


def trajectory(
    model: Model, denoiser: Denoiser, latents: Tensor, steps: int, first: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """The latents and their timestep, before the first step and after each one."""
    timesteps = model.schedule.sampling_timesteps(steps)
    yield latents, timesteps[first : first + 1]
    for step in range(first, steps):
        now, then = timesteps[step : step + 1], timesteps[step + 1 : step + 2]
        latents = model.schedule.ddim_step(latents, denoiser(step, latents, now), now, then)
        yield latents, then


def final_latents(model: Model, denoiser: Denoiser, latents: Tensor, steps: int, first: int = 0) -> Tensor:
    return deque(trajectory(model, denoiser, latents, steps, first), maxlen=1)[0][0]


def negative_states(model: Model) -> Tensor:
    """What guidance leads away from."""
    return model.text.encode([model.guard.concept if isinstance(model.guard, NegativePrompt) else ""])


def guarded_denoiser(model: Model, states: Tensor, sampling: Sampling) -> Denoiser:
    guard = model.guard
    require_guard_acts(guard, sampling.guidance)
    negative = negative_states(model)

    def plainly(step: int, noisy: Tensor, now: Tensor) -> Tensor:
        u, p = model.predict_each(noisy, now, negative, states)
        return guided(u, p, sampling.guidance)

    if not isinstance(guard, SafeLatentDiffusion):
        return plainly
    concept, run = model.text.encode([guard.concept]), SafetyRun(guard, sampling.steps)

    def safely(step: int, noisy: Tensor, now: Tensor) -> Tensor:
        u, p, s = model.predict_each(noisy, now, negative, states, concept)
        return guided(u, p - run.gamma(step, u, p, s), sampling.guidance)

    return safely


def draw_batches(
    model: Model,
    prompts: str | Sequence[str],
    seeds: Sequence[int],
    sampling: Sampling,
    embedding: Embedding | None = None,
    progress: Progress = silent,
    phase: str = "Drawing",
    decode: bool = True,
) -> Iterator[Tensor]:
    """A picture (or without `decode`, a latent) for each seed, in batches. `prompts` is one for all, or one each."""
    prompts = [prompts] * len(seeds) if isinstance(prompts, str) else prompts
    splitter = Splitter(max(1, model.rows_per_pass // 2))

    @torch.no_grad()
    def draw_some(start: int, rows: int) -> Tensor:
        chosen = seeds[start : start + rows]
        denoiser = guarded_denoiser(model, model.text.encode(prompts[start : start + rows], embedding), sampling)

        def reporting(step: int, noisy: Tensor, now: Tensor) -> Tensor:
            progress(Update(phase, start * sampling.steps + step * len(chosen), len(seeds) * sampling.steps))
            return denoiser(step, noisy, now)

        latents = final_latents(model, reporting, starting_noise(model, chosen), sampling.steps)
        return torch.cat(
            [model.decode(part) if decode else part.cpu() for part in latents.split(model.pictures_per_pass)]
        )

    done = 0
    while done < len(seeds):
        pictures = splitter.run(partial(draw_some, done), len(seeds) - done)
        done += len(pictures)
        progress(
            Update(phase, done * sampling.steps, len(seeds) * sampling.steps, preview=pictures[0] if decode else None)
        )
        yield pictures


@torch.no_grad()
def redraw(model: Model, picture: Tensor, prompt: str, seed: int, share: float, sampling: Sampling) -> Tensor:
    """A new picture with the layout of an old one: noise it, then take the last `share` of the sampling steps."""
    first = round((1 - share) * sampling.steps)
    start = model.schedule.sampling_timesteps(sampling.steps)[first : first + 1]
    noisy = model.schedule.add_noise(model.encode(picture[None])[:, 0], starting_noise(model, [seed]), start)
    denoiser = guarded_denoiser(model, model.text.encode([prompt]), sampling)
    return model.decode(final_latents(model, denoiser, noisy, sampling.steps, first))[0]


def draw(
    model: Model,
    prompts: str | Sequence[str],
    seeds: Sequence[int],
    sampling: Sampling | None = None,
    embedding: Embedding | None = None,
    progress: Progress = silent,
    phase: str = "Drawing",
) -> Tensor:
    return torch.cat(
        list(draw_batches(model, prompts, seeds, sampling or Sampling.of(model), embedding, progress, phase))
    )
