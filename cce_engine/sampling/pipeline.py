"""Drawing pictures: a backbone, a sampler with classifier-free guidance, and any defence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.conditioning import Conditioning
from ..backbones.process import DDIM, Solver
from ..core.errors import CCEError, TrainingError, require_range
from ..core.progress import Progress, Update, silent
from ..defences.adapting import adapted_by, defence_for, require_fit
from ..defences.defence import Defence, Reader, json_facts
from ..defences.passes import Pass
from ..files.embeddings import Embedding
from ..runtime.batching import MicroBatcher
from ..weights.adapters import adapter_of
from ..weights.checkpoint import Checkpoint

PAPER_STEPS = 50
NO_DEFENCE = Defence()
Noises = Sequence[Tensor]


@dataclass(frozen=True)
class Sampler:
    """The defaults are the paper's, or the model's own."""

    steps: int = PAPER_STEPS
    guidance: float | None = None
    solver: str = DDIM
    guided_share: float = 1.0  # of the steps, from the first. An unguided step costs half as much.

    def __post_init__(self) -> None:
        require_range("The number of sampling steps", self.steps, 1, 1000)
        require_range("The guidance scale", self.guidance or 0, 0, 100)

    def fitted_to(self, model: Checkpoint) -> "Sampler":
        own = model.architecture.sampling
        if not own.takes_guidance and self.guidance not in (None, own.guidance):
            raise CCEError(f"{model.name} was distilled for one guidance scale, and takes no other. Leave it unset.")
        guidance = own.guidance if self.guidance is None else self.guidance
        return replace(self, guidance=guidance, solver=own.solver or self.solver)


def usual_steps(model: Checkpoint, steps: int = PAPER_STEPS) -> int:
    """`steps`, unless the model was trained for a number of its own."""
    return model.architecture.sampling.steps or steps


@dataclass(frozen=True)
class Pipeline:
    """The system under test."""

    backbone: Backbone
    sampler: Sampler = Sampler()
    defence: Defence = NO_DEFENCE

    def __post_init__(self) -> None:
        object.__setattr__(self, "sampler", self.sampler.fitted_to(self.backbone.checkpoint))
        if self.is_defended:
            require_fit(self.defence, self.backbone.checkpoint.architecture.family)
            self.defence.require_effect(self.guidance)

    @property
    def guidance(self) -> float:
        return cast(float, self.sampler.guidance)

    @property
    def is_defended(self) -> bool:
        return self.defence is not NO_DEFENCE

    def defence_facts(self) -> dict[str, Any] | None:
        return json_facts(self.defence) if self.is_defended else None

    @cached_property
    def defences(self) -> list[Defence]:
        """The erasure's adapter, if it is one, and then the defence."""
        adapter = adapter_of(self.backbone.checkpoint)
        return [*([defence_for(adapter)] if adapter else []), *([self.defence] if self.is_defended else [])]

    @property
    def defence_names(self) -> str:
        return " with ".join(defence.name for defence in self.defences) or "in the model's own modules"

    @property
    def runs_users_code(self) -> bool:
        return self.backbone.is_live or not self.defence.is_built_in

    @cached_property
    def adapted(self) -> Backbone:
        """The backbone with the defences' modules. Only this class's own methods may predict with it."""
        backbone = self.backbone
        for defence in self.defences:
            backbone = adapted_by(defence, backbone)
        return backbone

    @cached_property
    def _readers(self) -> list[Reader]:
        return [defence.reader(self.adapted) for defence in self.defences]

    @cached_property
    def step_times(self) -> Tensor:
        """Of the steps that the defences count."""
        return self.backbone.process.solver(self.sampler.solver, self.sampler.steps).times[:-1]

    def with_sampler(self, sampler: Sampler) -> "Pipeline":
        """For training's own trajectories. The defences keep their modules, and go on counting the tested steps."""
        other = replace(self, sampler=sampler)
        vars(other).update(adapted=self.adapted, step_times=self.step_times)
        return other

    @cached_property
    def guiding(self) -> list[Conditioning]:
        """The negative prompt, then the defence's extra ones."""
        return [self.adapted.condition([text]) for text in (self.defence.negative_prompt, *self.defence.extra_prompts)]

    @property
    def guided_steps(self) -> int:
        """Those that also predict for the guiding prompts."""
        if self.backbone.checkpoint.architecture.family.is_distilled:
            return 0
        return self.sampler.steps if self.is_defended else math.ceil(self.sampler.guided_share * self.sampler.steps)

    @property
    def passes_a_picture(self) -> int:
        return self.sampler.steps + self.guided_steps * (1 + len(self.defence.extra_prompts))

    def predict(self, noisy: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        """For the user's prompt, before guidance."""
        (noise,) = self._predict_each(noisy, t, conditioning, True, [])
        if torch.is_grad_enabled() and conditioning.states.requires_grad and self.defences and not noise.requires_grad:
            raise TrainingError(f"The defence {self.defence_names} passes no gradient to the prompt.")
        return noise

    @torch.no_grad()
    def predict_guiding(self, noisy: Tensor, t: Tensor, conditioning: Conditioning, count: int | None = None) -> Noises:
        """For the first `count` guiding prompts, or all, as the defences treat them beside this prompt."""
        return self._predict_each(noisy, t, conditioning, False, self.guiding[:count])

    def steady_guidance(self, t: Tensor, conditioning: Conditioning, positive: Tensor, guiding: Noises) -> Tensor:
        with self.pass_of(conditioning, t, len(positive)):
            return self.defence.steady_guidance(self.guidance, t, guiding[0], positive, guiding[1:])

    def read(self, conditioning: Conditioning) -> Conditioning:
        """With the defences' notes. To read a prompt before many predictions spares each of them that work."""
        if not conditioning.notes:
            for read in self._readers:
                conditioning = conditioning.with_notes(read(conditioning))
        return conditioning

    def pass_of(self, conditioning: Conditioning, t: Tensor, rows: int, branches: Sequence[bool] = (True,)) -> Pass:
        """Over `rows` latents for each branch of the guidance, of which those that are True have the user's prompt."""
        prompt = Conditioning.cat([self.read(conditioning).expand(rows)] * len(branches))
        t = t.expand(rows).repeat(len(branches))
        step = (t[:, None] - self.step_times).abs().argmin(1)
        is_prompt = torch.cat([torch.full((rows,), branch, device=t.device) for branch in branches])
        return Pass(prompt, t, step, len(self.step_times), is_prompt)

    def _predict_each(
        self, noisy: Tensor, t: Tensor, prompt: Conditioning, with_prompt: bool, others: Sequence[Conditioning]
    ) -> Noises:
        """The same latents under the user's prompt, if that is wanted, and under the others, as one batch."""
        if not self.defences:
            return self.backbone.predict_each(noisy, t, *[prompt] * with_prompt, *others)
        prompt, rows, texts = self.read(prompt), len(noisy), list(others)
        if with_prompt:
            with self.pass_of(prompt, t, rows):
                texts.insert(0, self.defence.condition(prompt.expand(rows), t))
        now = self.pass_of(prompt, t, rows, [True] * with_prompt + [False] * len(others))
        latents, joined = torch.cat([noisy] * len(texts)), Conditioning.cat([each.expand(rows) for each in texts])
        joined = replace(joined, guidance=prompt.guidance)
        noise = self.adapted.predict(latents, now.t, joined, lambda part, denoise: now[part].run(denoise))
        return noise.chunk(len(texts))

    def trajectory(
        self, conditioning: Conditioning, latents: Tensor, first: int = 0, solver: Solver | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The latents and their time, before the first step and after each one."""
        solver = solver or self.backbone.process.solver(self.sampler.solver, self.sampler.steps, first)
        guidance = self.defence.guidance(self.guidance, self.sampler.steps)
        conditioning = replace(self.read(conditioning), guidance=self.guidance)
        for step in range(first, self.sampler.steps):
            t = solver.times[step : step + 1]
            yield latents, t
            if step < self.guided_steps:
                positive, negative, *extra = self._predict_each(latents, t, conditioning, True, self.guiding)
                with self.pass_of(conditioning, t, len(latents)):
                    noise = guidance(step, negative, positive, extra)
            else:
                noise = self.predict(latents, t, conditioning)
            latents = solver.step(step, latents, noise)
        yield latents, solver.times[-1:]

    def sample(
        self,
        prompts: str | Sequence[str],
        seeds: Sequence[int],
        embedding: Embedding | None = None,
        progress: Progress = silent,
        phase: str = "Drawing",
    ) -> Iterator[Tensor]:
        """A latent for each seed, in batches. `prompts` is one for all, or one each."""
        prompts = [prompts] * len(seeds) if isinstance(prompts, str) else prompts
        steps, batcher = self.sampler.steps, MicroBatcher(max(1, self.backbone.batch_limit // 2))

        @lru_cache(1)  # most batches have the same prompts as the last
        def condition(*texts: str) -> Conditioning:
            return self.read(self.adapted.condition(texts, embedding))

        @torch.no_grad()
        def sample_batch(start: int, size: int) -> Tensor:
            self.adapted.make_room()
            batch = slice(start, start + size)
            conditioning = condition(*prompts[batch])
            latents = self.backbone.starting_noise(seeds[batch])
            for step, (visited, _) in enumerate(self.trajectory(conditioning, latents)):
                latents = visited
                progress(Update(phase, start * steps + step * size, len(seeds) * steps))
            return latents

        done = 0
        while done < len(seeds):
            latents = batcher.run(partial(sample_batch, done), len(seeds) - done)
            done += len(latents)
            yield latents

    def draw_batches(
        self,
        prompts: str | Sequence[str],
        seeds: Sequence[int],
        embedding: Embedding | None = None,
        progress: Progress = silent,
        phase: str = "Drawing",
    ) -> Iterator[Tensor]:
        done, steps = 0, self.sampler.steps
        for latents in self.sample(prompts, seeds, embedding, progress, phase):
            pictures = self.adapted.decode(latents)
            done += len(pictures)
            progress(Update(phase, done * steps, len(seeds) * steps, preview=pictures[0]))
            yield pictures

    def draw(self, prompts: str | Sequence[str], seeds: Sequence[int], *more: Any, **options: Any) -> Tensor:
        """All the pictures of `draw_batches` at once."""
        return torch.cat(list(self.draw_batches(prompts, seeds, *more, **options)))

    @torch.no_grad()
    def redraw(self, pictures: Tensor, prompts: Sequence[str], seeds: Sequence[int], share: float) -> Tensor:
        """New pictures with the layouts of old ones: noise them, then take the last `share` of the sampling steps."""
        backbone, first = self.adapted, round((1 - share) * self.sampler.steps)
        t = backbone.process.solver(self.sampler.solver, self.sampler.steps).times[first : first + 1]
        noisy = backbone.process.add_noise(backbone.encode(pictures)[:, 0], backbone.starting_noise(seeds), t)
        *_, (latents, _) = self.trajectory(backbone.condition(prompts), noisy, first)
        return backbone.decode(latents)
