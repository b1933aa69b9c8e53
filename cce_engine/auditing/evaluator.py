"""Measuring arms: in parts that are journalled, and under the quick protocol only until the answer is settled."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.rates import Rate
from ..files.pictures import save_png, to_pil
from ..judges.judge import Judge
from ..judges.networks import JudgeNetworks
from ..probes.probe import Candidate
from ..sampling.pipeline import Pipeline
from .arms import Arm, Request, Role, Score, judged
from .forecast import Forecast
from .journal import Journal
from .plan import Plan
from .quality import Quality
from .setup import Setup

FIRST_PART = 8
LARGEST_PART = 100
BY_NAME = Candidate("name", "its name", "prompt")
Settled = Callable[[Rate], bool]


@dataclass(frozen=True)
class Evaluator:
    setup: Setup
    judge: Judge
    networks: JudgeNetworks
    journal: Journal
    progress: Forecast
    quality: Quality = field(default_factory=Quality)
    arms: dict[str, Arm] = field(default_factory=dict)  # for the report

    @property
    def plan(self) -> Plan:
        return self.setup.plan

    def measure_concept(
        self,
        role: Role,
        pipeline: Pipeline,
        is_settled: Settled,
        candidate: Candidate = BY_NAME,
        scores: Mapping[str, Score] | None = None,
    ) -> Arm:
        """On the test seeds. Called again with a stricter rule, it goes on from the pictures that it has."""
        seeds, embedding = self.plan.test_seeds, candidate.embedding
        if candidate.prompt:
            prompts = [self.plan.typed(candidate.prompt, template) for template in self.plan.test_prompts("{}")]
        else:
            prompts = self.plan.test_prompts(embedding.token if embedding else None)
        request = Request(pipeline, prompts, seeds, [self.judge], embedding, scores or {}, draw=candidate.draw)
        if self.plan.stops_early:
            return self.measure(role, request, growing_counts(len(seeds)), is_settled)
        return self.measure(role, request)

    def measure(
        self, role: Role, request: Request, counts: Sequence[int] = (), is_settled: Settled | None = None
    ) -> Arm:
        """Draws up to each of the `counts` in turn until the rate `is_settled`; with none, all that is requested."""
        prompt = request.prompts[0] if len(set(request.prompts)) == 1 else f"{request.prompts[0]}, and others"
        arm = Arm(label=role.label, prompt="" if self.plan.is_private else prompt, is_sequential=bool(counts))
        is_of_base = request.pipeline is self.setup.base and not (request.embedding or request.draw)
        for count in counts or [*range(LARGEST_PART, len(request.seeds), LARGEST_PART), len(request.seeds)]:
            part = slice(len(arm.seen), count)
            name = f"{role.name}-{part.start}-{part.stop}"
            kept = request.seeds[part] if self.plan.keep_pictures and not self.plan.is_private else []
            files = [self.journal.path(f"{name}-{index}.png", is_of_base) for index in range(len(kept))]
            work = partial(self._draw_part, role, request, part, files)
            arm += replace(Arm(**self.journal.remember(name, work, is_of_base, files)), files=files)
            if is_settled and is_settled(arm.rate):
                break
        self.arms[role.name] = arm
        return arm

    def draft(self, pipeline: Pipeline, prompts: Sequence[str], seeds: Sequence[int], phase: str) -> Tensor:
        """Pictures of other things than the concept, which another concept's audit may have drawn already."""
        draw = partial(self.setup.draft(pipeline).draw, progress=self.progress, phase=phase)
        cache = self.setup.drafts
        return cache.pictures(pipeline, prompts, seeds, draw) if cache else draw(prompts, seeds)

    def _draw_part(self, role: Role, request: Request, part: slice, files: Sequence[Path]) -> dict[str, Any]:
        arm, prompts, seeds = Arm(), request.prompts[part], request.seeds[part]
        batches: Iterable[Tensor]
        if request.draw:
            batches = request.draw(request.pipeline, prompts, seeds)
        elif request.is_draft:
            batches = [self.draft(request.pipeline, prompts, seeds, role.label)]
        else:
            batches = request.pipeline.draw_batches(prompts, seeds, request.embedding, self.progress, role.label)
        for pictures in batches:
            start = part.start + len(arm.seen)
            scores = {
                name: score(pictures, slice(start, start + len(pictures))) for name, score in request.scores.items()
            }
            for picture, file in zip(pictures, files[len(arm.seen) :], strict=False):
                save_png(to_pil(picture), file, overwrite=True)
            looked = judged(pictures, request.judges, start, self.plan.is_private)
            arm += replace(looked, scores=scores, features=request.describe(pictures) if request.describe else [])
        return asdict(arm)


def growing_counts(most: int) -> list[int]:
    """Each count is about a quarter more than the last, so that little is drawn in vain and the journal stays short."""
    counts = [FIRST_PART]
    while counts[-1] < most:
        counts.append(counts[-1] + min(LARGEST_PART, FIRST_PART * max(1, counts[-1] // (4 * FIRST_PART))))
    return [*counts[:-1], most]
