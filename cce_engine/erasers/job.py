"""What an eraser is asked to do, and the training data that it draws from the base model."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.conditioning import Conditioning
from ..backbones.student import Student
from ..backbones.text import TextEncoder
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.progress import Progress, Update
from ..core.seeds import seeds_for
from ..core.templates import cycled, fill
from ..files.examples import Examples
from ..runtime.devices import send
from ..runtime.draws import random_indices, stratified
from ..runtime.optimizer import Loss, Optimizer
from ..sampling.datasets import encode_examples
from ..sampling.pipeline import PAPER_STEPS, Pipeline, Sampler

NextLoss = Callable[[], Loss]


@dataclass(frozen=True)
class Hyperparameters:
    """A method's settings for one kind of model. The first four are 0 where it has no use for one."""

    steps: int = 0
    learning_rate: float = 0
    batch_size: int = 0
    pictures: int = 0  # how many it draws from the base model
    sampling_steps: int = PAPER_STEPS
    layers: Callable[[str], bool] | None = None  # which weights it trains; None for SA's choice by the concept's kind
    replacements: Mapping[str, Sequence[str]] = field(
        default_factory=dict
    )  # by kind: the first that is not the concept
    kept_prompts: Sequence[str] = ()  # what UCE preserves and SA replays, less those that name the concept
    uses_templates: bool = False  # ESD and UCE erase the name in every training template, and not only alone
    trajectory_share: float = 1.0  # of the sampling steps, from the first, at which ESD trains
    alternates_teacher: bool = False  # every other trajectory of ESD is the frozen model's
    ewc_weight: float = 50.0  # SA's lambda; the replay's weight, gamma, is 1


@dataclass(frozen=True)
class NoisedBatch:
    noisy: Tensor
    noise: Tensor
    t: Tensor

    def __getitem__(self, part: slice) -> "NoisedBatch":
        return NoisedBatch(self.noisy[part], self.noise[part], self.t[part])

    def denoising_loss(self, backbone: Backbone, conditioning: Conditioning) -> Tensor:
        return F.mse_loss(backbone.predict(self.noisy, self.t, conditioning), self.noise)


@dataclass(frozen=True)
class Job:
    base: Backbone
    concept: Concept
    templates: Sequence[str]
    settings: Hyperparameters
    seed: int
    progress: Progress
    replacement: str | None = None
    preserve: Sequence[str] = ()
    examples: Examples | None = None
    learned_words: str | None = None  # an embedding's, which the base's text encoder knows
    erased_with: Sequence[Concept] = ()
    others: Sequence["Job"] = ()  # theirs, if this is the first

    @property
    def each(self) -> list["Job"]:
        """A job for each concept."""
        return [self, *self.others]

    @property
    def _erased_names(self) -> list[str]:
        return [concept.name.casefold() for concept in (self.concept, *self.erased_with)]

    @property
    def erased_words(self) -> str:
        return self.learned_words or self.concept.name

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    @property
    def replacement_name(self) -> str:
        """UCE's guide, SA's surrogate or AC's anchor. Empty for the blank prompt."""
        erased, usual = self._erased_names, self.settings.replacements.get(self.concept.kind, [""])
        name = self.replacement or next((name for name in usual if name not in erased), usual[0])
        if name.casefold() in erased:
            raise CCEError(f"{name!r} is erased, so it cannot replace itself or another. Name one with --replacement.")
        return name

    @property
    def kept_prompts(self) -> list[str]:
        """The empty prompt is among them, since guidance rests on it."""
        usual, erased = self.settings.kept_prompts, self._erased_names
        others = (prompt for prompt in usual if not any(name in prompt.casefold() for name in erased))
        return ["", *self.preserve, *others]

    def prompts(self, name: str) -> list[str]:
        """The name alone, then in every training template."""
        return [fill(template, name) for template in ("{}", *self.templates)]

    def erased_prompts(self, name: str) -> list[str]:
        return self.prompts(name) if self.settings.uses_templates else [name]

    def draw_latents(self, prompts: Sequence[str], count: int, purpose: str) -> Tensor:
        """Latent i is of prompt i % len(prompts)."""
        pipeline, seeds = (
            Pipeline(self.base, Sampler(self.settings.sampling_steps)),
            seeds_for(purpose, self.seed, count),
        )
        batches = pipeline.sample(cycled(prompts, count), seeds, progress=self.progress, phase=f"Drawing {purpose}")
        return torch.cat([latents.cpu() for latents in batches])

    def concept_latents(self) -> Tensor:
        if self.examples:
            return encode_examples(self.base, self.examples, self.templates, self.progress).means
        return self.draw_latents([self.concept.prompt(self.erased_words)], self.settings.pictures, "examples")

    def batch_indices(self, choices: Sized) -> Tensor:
        return random_indices(choices, self.settings.batch_size, self.generator)

    def noised(self, latents: Tensor, t: Tensor | None = None) -> NoisedBatch:
        noise = torch.randn(latents.shape, generator=self.generator)
        t = stratified(len(latents), self.generator) if t is None else t
        latents, noise, t = (send(part, self.base.device) for part in (latents, noise, t))
        return NoisedBatch(self.base.process.add_noise(latents, noise, t), noise, t)

    def train(self, student: Student, next_loss: NextLoss, weight_decay: float) -> dict[str, Tensor]:
        """Returns the weights that a gradient reached."""
        settings, backbone = self.settings, student.backbone
        weights, batcher = student.weights.values(), backbone.training_batcher()
        optimizer = Optimizer(weights, batcher, backbone.dtype, weight_decay=weight_decay)
        for step in range(settings.steps):
            optimizer.step(next_loss(), settings.batch_size, settings.learning_rate)
            self.progress(Update("Erasing", step + 1, settings.steps, optimizer.loss))
        optimizer.check()
        return {name: weight.detach().cpu() for name, weight in student.weights.items() if weight.grad is not None}


def in_turn(sources: Sequence[NextLoss]) -> NextLoss:
    """Each update is for one concept."""
    turns = cycle(sources)
    return lambda: next(turns)()


def word_ids(text: TextEncoder, words: str) -> Tensor:
    """Those between the start and the end token, added words too."""
    ids = text.ids([words])[0]
    return ids[1 : ids.tolist().index(text.tokenizer.eos_token_id)]
