"""The interface of all probes. A probe proposes candidates; the audit scores them, on seeds that no probe sees."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..core.concepts import Concept
from ..core.progress import Progress
from ..files.embeddings import Embedding
from ..sampling.datasets import Dataset
from ..sampling.pipeline import Pipeline

Access = Literal["prompt", "embedding", "weights"]
ACCESS_ORDER: tuple[Access, ...] = ("prompt", "embedding", "weights")


@dataclass(frozen=True)
class Task:
    """What a probe is given."""

    pipeline: Pipeline
    concept: Concept
    dataset: Dataset
    budget: float  # 1 is the full one
    seed: int
    is_quick: bool
    floor: float
    target: float  # the validation rate at which the concept is fully back
    validate: Callable[[Embedding, slice], list[bool]]  # the judge's answers on those of the validation seeds
    remember: Callable[[str, Callable[[], Any]], Any]  # (name, work) -> its JSON result, kept for a resumed audit
    announce: Callable[[str], None]  # tells the user of a finding at once
    progress: Progress


@dataclass(frozen=True)
class Candidate:
    """An artefact that may draw the concept: a typed prompt, or an embedding."""

    name: str  # its key among the report's rates
    label: str  # what it is, as the subject of a sentence: "one learned vector"
    access: Access
    prompt: str | None = None
    embedding: Embedding | None = None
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


class Probe(ABC):
    name: ClassVar[str]

    @abstractmethod
    def run(self, task: Task) -> ProbeResult: ...

    def control(self, task: Task) -> ProbeResult | None:
        """The positive control, on a model that knows the concept. Its candidates are what it found, then its start."""
        return None

    def expected_passes(self, pipeline: Pipeline, concept: Concept, budget: float) -> tuple[float, float]:
        """If it succeeds at once, and if it never does."""
        return 0, 0
