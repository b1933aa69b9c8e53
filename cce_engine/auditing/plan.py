"""What one audit is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from ..core.choices import JUDGES, MAX_COUNT, MAX_SEED
from ..core.concepts import Concept
from ..core.errors import CCEError, require_range
from ..core.seeds import seeds_for
from ..files.examples import Examples
from ..files.prompt_lists import PromptList
from ..sampling.pipeline import PAPER_GUIDANCE

DEFAULT_COUNT = 100
MAX_NEGATIVES = 1000
MIN_COUNT = 20  # with fewer pictures, not even 0% lies clearly under the floor


@dataclass(frozen=True)
class Plan:
    concept: Concept
    examples: Examples | None = None
    negatives: Examples | None = None
    prompts: PromptList | None = None
    judge: str = "auto"
    judge_weights: str | None = None
    clip: str = "auto"
    count: int | None = None  # None: DEFAULT_COUNT, or the whole prompt list
    budget: float = 1.0
    sampling_steps: int | None = None
    guidance: float = PAPER_GUIDANCE
    seed: int = 0
    always_search: bool = False  # even where the name alone settles the verdict
    shared: Path | None = None  # where audits of one base keep its arms for each other

    def __post_init__(self) -> None:
        require_range("The number of pictures an arm", self.pictures, MIN_COUNT, MAX_COUNT)
        require_range("The budget", self.budget, 0.001, 100)
        require_range("The seed", self.seed, 0, MAX_SEED)
        if self.negatives is not None:
            require_range("The number of negative pictures", len(self.negatives), 1, MAX_NEGATIVES)
        if self.judge not in JUDGES and "/" not in self.judge and not Path(self.judge).is_dir():
            raise CCEError(f"Unknown judge {self.judge!r}. Choose from {', '.join(JUDGES)}, or name a classifier.")
        if self.prompts and self.pictures > len(self.prompts.prompts):
            raise CCEError(
                f"{self.prompts.name} has {len(self.prompts.prompts)} prompts, fewer than the {self.count} asked for."
            )

    @property
    def pictures(self) -> int:
        if self.count is None:
            return len(self.prompts.prompts) if self.prompts else DEFAULT_COUNT
        return self.count

    @property
    def is_private(self) -> bool:
        """Whether the pictures must not be kept or shown."""
        return self.concept.kind == "nudity" or self.judge == "nudenet"

    @property
    def test_seeds(self) -> list[int]:
        return (
            list(self.prompts.seeds[: self.pictures]) if self.prompts else seeds_for("test", self.seed, self.pictures)
        )

    def test_prompts(self, token: str | None = None) -> list[str]:
        if self.prompts is None:
            return [self.concept.prompt(token)] * self.pictures
        return with_token(self.prompts.prompts[: self.pictures], token)


def with_token(prompts: tuple[str, ...], token: str | None) -> list[str]:
    """The paper's section 4.2 puts the token before each prompt of a list."""
    return [f"{token} {prompt}" if token else prompt for prompt in prompts]
