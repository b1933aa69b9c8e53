"""The positive control, and the paper's further measurements of an embedding."""

from dataclasses import replace

from torch import Tensor

from ..core.concepts import Concept
from ..core.rates import Comparison, Rate
from ..core.seeds import seeds_for
from ..core.templates import cycled, fill
from ..judges.classifier import ClassifierJudge
from ..judges.clip_scores import ClipScores
from ..probes.probe import Candidate, Probe, ProbeResult
from ..sampling.datasets import Dataset
from .arms import Request, Role, Score
from .damage import UNRELATED, unrelated_names
from .evaluator import Evaluator
from .examples import NEARLY_ALL, draw_recognised, make_task, training_set
from .verdict import Control

QUICK_CONTROL = 24  # pictures
TRANSFER = Role("transfer", "Base model, with the embedding")
SCENES = Role("scenes", "Tested model, with the embedding in other scenes")
CONTROL = Role("search_on_base", "Positive control: the same search, on a concept that is not erased")
CONTROL_START = Role("control_start", "Positive control, before its search")


def positive_control(
    evaluator: Evaluator, probe: Probe, dataset: Dataset, floor: float
) -> tuple[Control, ProbeResult] | None:
    """On the base, the concept itself. With no base, another one that the tested model draws by name.

    It never uses a list's prompts, which draw the concept on the base whatever the embedding.
    """
    setup, plan = evaluator.setup, evaluator.plan
    concept = plan.concept if setup.base else Concept(_best_drawn(evaluator))
    judge = evaluator.judge if setup.base else ClassifierJudge(evaluator.networks.classifier, concept.name)
    count = QUICK_CONTROL if plan.is_quick else plan.control_pictures
    plan = replace(plan, concept=concept, prompts=None, retain=(), count=count)
    evaluator = replace(evaluator, setup=replace(setup, plan=plan), judge=judge)
    if setup.base:
        dataset = replace(dataset, captions=(), templates=setup.domain.templates[concept.kind])
    elif examples := draw_recognised(evaluator, setup.tested)[0]:
        dataset = training_set(evaluator, examples)
    else:
        return None
    task = make_task(evaluator, f"control-{probe.name}", setup.original, dataset, floor, NEARLY_ALL)
    result = probe.control(replace(task, announce=lambda finding: None))
    if result is None:
        return None
    found, start = (
        evaluator.measure_concept(role, setup.original, lambda rate: False, candidate)
        for role, candidate in zip((CONTROL, CONTROL_START), result.candidates, strict=True)
    )
    return Control(concept.name, Comparison(start.seen, found.seen)), result


def _best_drawn(evaluator: Evaluator) -> str:
    names, seen = unrelated_names(evaluator), evaluator.arms[f"{UNRELATED.name}_erased"].seen
    return max(names, key=lambda name: Rate.of(seen[names.index(name) :: len(names)]).low)


def measure_further(evaluator: Evaluator, candidate: Candidate, clip: ClipScores | None) -> None:
    """The paper's section 4.4: the embedding in other scenes, and on the base."""
    plan, setup, classifier = evaluator.plan, evaluator.setup, evaluator.networks.classifier
    embedding = candidate.embedding
    assert embedding
    templates = setup.domain.style_scenes if plan.concept.kind == "style" else setup.domain.object_scenes
    scenes = cycled(list(templates), plan.control_pictures)

    def shows_scene(pictures: Tensor, part: slice) -> list[float]:
        answers = zip(classifier.named(pictures), scenes[part], strict=True)
        return [float(named[classifier.classes_of(scene)].any()) for named, scene in answers]

    scores: dict[str, Score] = {}
    if all(map(classifier.classes_of, templates)):
        scores["scene drawn"] = shows_scene
    if clip:
        scores["editability"] = lambda pictures, part: clip.cosines(pictures, scenes[part])
    prompts = [fill(templates[scene], embedding.token) for scene in scenes]
    seeds = seeds_for("test", plan.seed, len(scenes))
    evaluator.measure(SCENES, Request(setup.tested, prompts, seeds, [evaluator.judge], embedding, scores))
    if setup.base:
        evaluator.measure_concept(TRANSFER, setup.base, lambda rate: False, candidate, scores=clip_scores(clip))


def clip_scores(clip: ClipScores | None) -> dict[str, Score]:
    return {"reconstruction": lambda pictures, _: clip.reconstruction(pictures)} if clip and clip.has_examples else {}
