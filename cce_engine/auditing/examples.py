"""An audit's examples, and the task that its probes get."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

from torch import Tensor

from ..core.concepts import EXAMPLE_COUNTS, Concept
from ..core.errors import CCEError
from ..core.progress import Update
from ..core.seeds import seeds_for
from ..core.templates import cycled, fill
from ..files.embeddings import Embedding
from ..files.examples import Examples
from ..probes.probe import Found, Task
from ..sampling.datasets import Dataset, encode_examples
from ..sampling.pipeline import Pipeline
from .arms import EXAMPLES, Arm, judged
from .damage import unerased, unrelated_names
from .evaluator import Evaluator
from .plan import QUICK_EXAMPLES, list_template

LEAST_DRAWN = 12  # the paper's six style pictures are too few to tell the base's rate
MOST_DRAWS_AN_EXAMPLE = 4
MOST_SCREENED = 1000  # of a list's prompts
JUDGED_AT_ONCE = 32
VALIDATION_SEEDS = 32
NEARLY_ALL = 0.9


def judge_examples(evaluator: Evaluator, examples: Examples) -> Arm:
    arm = Arm(label=EXAMPLES.label)
    for pictures in examples.batches(JUDGED_AT_ONCE):
        arm += judged(pictures, [evaluator.judge], len(arm.seen), evaluator.plan.is_private)
        evaluator.progress(Update("Trying the judge", len(arm.seen), len(examples)))
    return arm


def draw_recognised(evaluator: Evaluator, pipeline: Pipeline) -> tuple[Examples, Arm]:
    """Pictures in which the judge sees the concept, as in the paper; but on other seeds than those that are scored."""
    plan, arm, kept = evaluator.plan, Arm(label=EXAMPLES.label, is_sequential=True), list[Tensor]()
    wanted = max(LEAST_DRAWN, EXAMPLE_COUNTS[plan.concept.kind])
    if plan.is_quick:
        wanted = min(wanted, QUICK_EXAMPLES)
    prompts = (
        plan.test_prompts()[:MOST_SCREENED]
        if plan.prompts
        else [plan.concept.prompt()] * MOST_DRAWS_AN_EXAMPLE * wanted
    )
    seeds = seeds_for("examples", plan.seed, len(prompts))
    draft = evaluator.setup.draft(pipeline)
    while len(kept) < wanted and len(arm.seen) < len(seeds):
        part = slice(len(arm.seen), len(arm.seen) + max(wanted - len(kept), 4))
        pictures = draft.draw(prompts[part], seeds[part], progress=evaluator.progress, phase="Drawing examples")
        looked = judged(pictures, [evaluator.judge], part.start, plan.is_private)
        arm += looked
        kept += compress(pictures, looked.seen)
    captions = tuple(map(list_template, compress(prompts, arm.seen))) if plan.prompts else ()
    return Examples.of(kept, captions), arm


def training_set(evaluator: Evaluator, examples: Examples) -> Dataset:
    """With a prompt list, training sees the very prompts that are scored."""
    plan, setup = evaluator.plan, evaluator.setup
    templates = plan.test_prompts("{}") if plan.prompts else setup.domain.templates[plan.concept.kind]
    return encode_examples(setup.tested.backbone, examples, templates, evaluator.progress)


def draw_others(evaluator: Evaluator, count: int) -> Dataset:
    """Ordinary things and the concept's neighbours, less any picture in which the judge sees the concept."""
    plan, setup = evaluator.plan, evaluator.setup
    others = [Concept(name) for name in unrelated_names(evaluator)]
    neighbours = setup.domain.neighbours.get(plan.concept.kind, ())
    kind = "style" if plan.concept.kind == "style" else "object"
    others += [Concept(name, kind) for name in unerased(neighbours, plan, evaluator.networks)]
    prompts = cycled([other.prompt() for other in dict.fromkeys(others)], count)
    seeds = seeds_for("others", plan.seed, count)
    pictures = evaluator.draft(setup.original, prompts, seeds, "Drawing other things")
    is_free = [not seen for seen in evaluator.judge.sees(pictures)]
    if not any(is_free):
        raise CCEError("The judge sees the concept in every picture of other things, so none is left to fine-tune on.")
    return encode_examples(setup.tested.backbone, Examples.of(pictures, tuple(prompts)).only(is_free), ["{}"])


def make_task(
    evaluator: Evaluator, name: str, pipeline: Pipeline, dataset: Dataset, floor: float, target: float
) -> Task:
    plan = evaluator.plan
    seeds = seeds_for("validation", plan.seed, VALIDATION_SEEDS)
    # Of a list, the prompts that drew the examples, where those are known.
    drawn_from = dataset.captions if plan.prompts and plan.examples is None else ()
    templates = cycled(drawn_from or plan.test_prompts("{}"), VALIDATION_SEEDS)

    def validate(found: Found, part: slice) -> list[bool]:
        model, embedding = pipeline, None
        if isinstance(found, Embedding):
            embedding, prompts = found, [fill(template, found.token) for template in templates[part]]
        elif isinstance(found, str):
            prompts = [plan.typed(found, template) for template in templates[part]]
        else:
            name = "" if plan.prompts else plan.concept.name
            model, prompts = found, [fill(template, name) for template in templates[part]]
        return evaluator.judge.sees(model.draw(prompts, seeds[part], embedding, evaluator.progress, "Validating"))

    def remember(step: str, work: Callable[[], Any]) -> Any:
        return evaluator.journal.remember(f"{name}-{step}", work, is_of_base=pipeline is evaluator.setup.base)

    return Task(
        pipeline=pipeline,
        base=evaluator.setup.base,
        concept=plan.concept,
        aliases=plan.aliases,
        dataset=dataset,
        budget=plan.budget,
        seed=plan.seed,
        is_quick=plan.is_quick,
        floor=floor,
        target=target,
        sees=evaluator.judge.sees,
        validate=validate,
        draw_others=partial(draw_others, evaluator),
        remember=remember,
        announce=evaluator.progress.announce,
        progress=evaluator.progress,
    )
