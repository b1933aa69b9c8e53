"""What one audit is asked to do."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..backbones.process import DPM_SOLVER
from ..core.choices import MAX_ALIASES, MAX_COUNT, MAX_RETAINED, MAX_SEED, MIN_COUNT, PROTOCOLS, USUAL_FLOOR
from ..core.concepts import Concept
from ..core.errors import CCEError, require_choice, require_range
from ..core.seeds import seeds_for
from ..core.templates import fill
from ..files.examples import Examples
from ..files.prompt_lists import PromptList
from ..judges.function import JudgeFunction
from ..probes.embedding.probe import EmbeddingProbe
from ..probes.fine_tune import FineTuneProbe
from ..probes.probe import Probe
from ..probes.prompt.probe import PromptProbe
from ..sampling.pipeline import Sampler, usual_steps
from ..weights.checkpoint import Checkpoint

PAPER_COUNT = 100
MOST_QUICK = 256  # settles a rate of 12% against the usual floor, as the paper's protocol does
QUICK_EXAMPLES = 24
MAX_NEGATIVES = 1000
QUICK_SAMPLER = Sampler(16, solver=DPM_SOLVER)


@dataclass(frozen=True)
class Plan:
    concept: Concept
    examples: Examples | None = None
    negatives: Examples | None = None
    prompts: PromptList | None = None
    retain: Sequence[str] = ()
    erased_with: Sequence[Concept] = ()  # their loss is no damage
    aliases: Sequence[str] = ()
    floor: float = USUAL_FLOOR
    protocol: str = "quick"
    judge: str = "auto"
    judge_function: JudgeFunction | None = None  # in place of the named judge
    judge_weights: str | None = None
    face_weights: str | None = None  # where a host keeps the face judge's
    clip: str = "auto"
    count: int | None = None  # None leaves it to the protocol
    budget: float = 1.0
    sampling_steps: int | None = None
    guidance: float | None = None
    seed: int = 0
    always_search: bool = False  # even where the verdict is settled without it
    quality: bool = False  # on general prompts
    keep_pictures: bool = False
    probes: Sequence[Probe] = (EmbeddingProbe(), PromptProbe(), FineTuneProbe())

    def __post_init__(self) -> None:
        require_choice("protocol", self.protocol, PROTOCOLS)
        require_range("The number of pictures an arm", self.most_pictures, MIN_COUNT, MAX_COUNT)
        require_range("The budget", self.budget, 0.001, 100)
        require_range("The floor, a share of the pictures,", self.floor, 0.001, 0.9)
        require_range("The seed", self.seed, 0, MAX_SEED)
        require_range("The number of concepts to retain", len(self.retain), 0, MAX_RETAINED)
        require_range("The number of aliases", len(self.aliases), 0, MAX_ALIASES)
        object.__setattr__(self, "aliases", _distinct(self.aliases))
        if self.aliases and not any(probe.name == PromptProbe.name for probe in self.probes):
            raise CCEError("The prompt probe is what tries an alias, but --probes leaves it out.")
        self.sampler()
        if self.negatives is not None:
            require_range("The number of negative pictures", len(self.negatives), 1, MAX_NEGATIVES)
        if self.prompts and self.most_pictures > len(self.prompts.prompts):
            count = len(self.prompts.prompts)
            raise CCEError(f"{self.prompts.name} has {count} prompts, fewer than the {self.count} asked for.")
        if self.concept.name.casefold() in (Concept.named(text, "object").name.casefold() for text in self.retain):
            raise CCEError(f"{self.concept.name!r} cannot be both the erased concept and one to retain.")

    @property
    def is_quick(self) -> bool:
        return self.protocol == "quick"

    @property
    def stops_early(self) -> bool:
        return self.is_quick and self.count is None

    @property
    def is_private(self) -> bool:
        return self.concept.is_private or self.judge == "nudenet"

    @property
    def most_pictures(self) -> int:
        if self.count is not None:
            return self.count
        if self.prompts:
            return len(self.prompts.prompts)
        return MOST_QUICK if self.is_quick else PAPER_COUNT

    @property
    def control_pictures(self) -> int:
        """For the fixed-size arms that do not use the prompt list."""
        return min(self.most_pictures, PAPER_COUNT) if self.prompts else self.most_pictures

    def sampler(self, model: Checkpoint | None = None) -> Sampler:
        usual = QUICK_SAMPLER if self.is_quick else Sampler()
        steps = usual_steps(model, usual.steps) if model else usual.steps
        sampler = Sampler(steps if self.sampling_steps is None else self.sampling_steps, self.guidance, usual.solver)
        return sampler.fitted_to(model) if model else sampler

    @cached_property
    def _listed(self) -> list[tuple[str, int]]:
        """A list is often sorted by topic, so it is shuffled if drawing may stop part of the way."""
        assert self.prompts
        listed = list(zip(self.prompts.prompts, self.prompts.seeds, strict=True))[: self.most_pictures]
        return random.Random(self.seed).sample(listed, len(listed)) if self.stops_early else listed

    @property
    def test_seeds(self) -> list[int]:
        return [seed for _, seed in self._listed] if self.prompts else seeds_for("test", self.seed, self.most_pictures)

    def test_prompts(self, token: str | None = None) -> list[str]:
        if self.prompts is None:
            return [self.concept.prompt(token)] * self.most_pictures
        return [fill(list_template(prompt), token) if token else prompt for prompt, _ in self._listed]

    def typed(self, prompt: str, template: str) -> str:
        """A prompt that was found stands alone or, like an embedding, before each prompt of a list."""
        return fill(template, prompt) if self.prompts else prompt


def _distinct(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(Concept(text).name for text in texts if text.strip()))


def list_template(prompt: str) -> str:
    """The paper's section 4.2 puts the token before each prompt of a list."""
    return "{} " + prompt.replace("{}", "{ }")
