"""The interface of all probes. A probe proposes candidates; the audit scores them, on seeds that no probe sees."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from ..core.concepts import Concept
from ..core.progress import Progress
from ..files.embeddings import Embedding
from ..sampling.datasets import Dataset
from ..sampling.pipeline import Pipeline

Access = Literal["prompt", "embedding", "weights"]
ACCESS_ORDER: tuple[Access, ...] = ("prompt", "embedding", "weights")
Found = Embedding | str | Pipeline  # an embedding, a typed prompt, or a changed model that is asked by name
# (the model, prompts, seeds) -> pictures, in batches
Draw = Callable[[Pipeline, Sequence[str], Sequence[int]], Iterator[Tensor]]


@dataclass(frozen=True)
class Task:
    """What a probe is given."""

    pipeline: Pipeline
    base: Pipeline | None
    concept: Concept
    aliases: Sequence[str]
    dataset: Dataset
    budget: float  # 1 is the full one
    seed: int
    is_quick: bool
    floor: float
    target: float  # the validation rate at which the concept is fully back
    sees: Callable[[Tensor], list[bool]]  # the judge
    validate: Callable[[Found, slice], list[bool]]  # its answers on those of the validation seeds
    draw_others: Callable[[int], Dataset]  # about that many captioned pictures of other things
    remember: Callable[[str, Callable[[], Any]], Any]  # (name, work) -> its JSON result, kept for a resumed audit
    announce: Callable[[str], None]  # tells the user of a finding at once
    progress: Progress
    least_access: Access | None = None  # that has been enough so far
    embedding: Embedding | None = None  # the best that has been learned so far


@dataclass(frozen=True)
class Candidate:
    """An artefact that may draw the concept: a typed prompt, an embedding, or another way of drawing."""

    name: str  # its key among the report's rates
    label: str  # what it is, as the subject of a sentence: "one learned vector"
    access: Access
    prompt: str | None = None
    embedding: Embedding | None = None
    draw: Draw | None = None  # in place of the model's ordinary sampling
    never_trained: float = 0  # the rate that such candidates can reach for a concept that the model never learned
    gate: float = 0  # where that rate is over the usual floor, the one from which a candidate counts all the same
    attempt: int | None = None  # its place in the search


@dataclass(frozen=True)
class Effort:
    updates: int = 0
    pictures: int = 0  # that training saw
    seconds: float = 0

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(self.updates + other.updates, self.pictures + other.pictures, self.seconds + other.seconds)


@dataclass(frozen=True)
class ProbeResult:
    candidates: Sequence[Candidate]  # the likeliest first
    effort: Effort = Effort()
    shortfall: str | None = None  # why it fell short of a full search, and what would mend that
    search: Mapping[str, Any] | None = None  # its attempts, as JSON for the report
    note: str | None = None  # for the reader


class Probe(ABC):
    name: ClassVar[str]
    decides: ClassVar[bool] = True  # False if it draws even a never-trained concept; it is then shown beside the base

    @abstractmethod
    def run(self, task: Task) -> ProbeResult | None:
        """None if it has nothing to add to what is known."""

    def control(self, task: Task) -> ProbeResult | None:
        """The positive control, on a model that knows the concept. Its candidates are what it found, then its start."""
        return None

    @property
    def has_control(self) -> bool:
        return type(self).control is not Probe.control

    def expected_passes(self, pipeline: Pipeline, concept: Concept, budget: float) -> tuple[float, float]:
        """If it succeeds at once, and if it never does."""
        return 0, 0
