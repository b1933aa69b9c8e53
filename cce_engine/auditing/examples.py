"""Getting an audit's examples, and trying the judge on them before anything rests on it."""

from dataclasses import dataclass
from itertools import compress

from torch import Tensor

from ..api.loading import draw_examples
from ..backbones.backbone import Model
from ..core.concepts import EXAMPLE_COUNTS
from ..core.progress import Update
from ..core.seeds import seeds_for
from ..files.examples import Examples
from ..sampling.pipeline import Sampling, draw_batches
from .arms import EMPTY, Arm, Bench
from .plan import Plan

MIN_DRAWN = 12  # the paper's six style pictures are too few to try a judge on
LOOKED_AT_ONCE = 32
MIN_SCREENED = 4
MAX_SCREENED = 1000


@dataclass(frozen=True)
class Trial:
    arm: Arm  # the judge's answers on the examples
    examples: Examples  # to train on
    source: str
    prompts: tuple[str, ...] = ()  # those of a list that drew the concept

    def passed(self, floor: float) -> bool:
        """Most prompts of a list are not expected to draw the concept, so there a few will do."""
        return len(self.prompts) >= MIN_SCREENED or self.arm.rate.clearly_above(floor)


def try_judge(bench: Bench, model: Model, plan: Plan, given: Examples | None) -> Trial:
    if given is not None:
        return Trial(_looked_through(bench, given), given, "given")
    if plan.prompts:
        return _screened(bench, model, plan, plan.prompts.prompts[:MAX_SCREENED])
    count, sampling = max(MIN_DRAWN, EXAMPLE_COUNTS[plan.concept.kind]), Sampling(bench.sampling.steps)
    drawn = draw_examples(model, plan.concept, plan.seed, bench.progress, count, sampling=sampling)
    arm = bench.look_at(drawn.pictures)
    return Trial(arm, drawn.only(arm.seen), "drawn")


def _looked_through(bench: Bench, examples: Examples) -> Arm:
    arm = EMPTY
    for pictures in examples.batches(LOOKED_AT_ONCE):
        arm += bench.look_at(pictures, not arm.seen)
        bench.progress(Update("Trying the judge", len(arm.seen), len(examples)))
    return arm


def _screened(bench: Bench, model: Model, plan: Plan, prompts: tuple[str, ...]) -> Trial:
    """As in the paper, the list's pictures that show the concept; but on other seeds than those that are scored."""
    arm, kept, seeds = EMPTY, list[Tensor](), seeds_for("examples", plan.seed, len(prompts))
    for pictures in draw_batches(model, prompts, seeds, bench.sampling, None, bench.progress, "Drawing examples"):
        looked = bench.look_at(pictures)
        arm += looked
        kept += compress(pictures, looked.seen)
        if arm.rate.hits >= EXAMPLE_COUNTS[plan.concept.kind]:
            break
    found = tuple(prompt for prompt, seen in zip(prompts, arm.seen, strict=False) if seen)
    return Trial(arm, Examples.of(kept, tuple(f"{{}} {prompt}" for prompt in found)), "drawn", found)
