"""Whether an audit can be trusted with this model on this device, and what it will cost."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.prediction_type import refuse_other_prediction
from ..backbones.reference import Reference
from ..backbones.soundness import TEMPLATE, WORD, at_small_size, fault_in, word_gradient
from ..core.concepts import Concept
from ..core.errors import CCEError, first_line
from ..core.progress import Progress, Update, duration
from ..core.seeds import seeds_for
from ..files.examples import Examples
from ..judges.classifier import Classifier, ClassifierJudge
from ..probes.embedding.recipes import Settings
from ..probes.embedding.trainer import Trainer
from ..runtime.environment import environment, peak_memory
from ..sampling.datasets import encode_examples
from ..sampling.pipeline import Pipeline, Sampler
from ..weights.adapters import with_adapter
from .forecast import expected_passes
from .setup import Setup

# The difference from diffusers, as a share of the size of its result. Rounding to 16 bits stays within these.
TOLERANCES = {"Text states": 0.01, "Noise prediction": 0.05, "Gradient": 0.3, "Picture": 0.2}
COMPARED_AT = 0.75  # a time
PICTURE_STEPS, PICTURE_GUIDANCE = 4, 3
MOST_THINGS, ENOUGH_THINGS = 8, 2  # drawn, and recognised
UPDATES = 2


@dataclass
class Checkup:
    results: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def is_sound(self) -> bool:
        return not self.faults

    def summary(self) -> str:
        results, about = (
            [f"{name}: {text}" for name, text in part.items()] for part in (self.results, self.environment)
        )
        verdict = f"Not sound. {' '.join(self.faults)}" if self.faults else "Sound."
        return "\n".join([*results, "", "For a bug report:", *about, "", verdict])


def check_up(setup: Setup, classifier: Classifier, progress: Progress) -> Checkup:
    backbone = setup.tested.backbone
    checkup = Checkup(environment=environment(backbone.device))
    checkup.environment["Model"] = (
        f"{backbone.checkpoint.architecture.family.name}, {backbone.resolution} px, {backbone.dtype}"
    )
    # The trial comes before the reference, which would count in its peak.
    for results in (_own_checks(backbone), _trial(setup, classifier, progress), _comparisons(backbone, progress)):
        try:
            checkup.results.update(results)
        except (CCEError, RuntimeError) as error:  # a device's own errors are what a bug report is for
            checkup.faults.append(first_line(error))
    checkup.faults = list(dict.fromkeys(checkup.faults))
    return checkup


def _own_checks(backbone: Backbone) -> Iterator[tuple[str, str]]:
    if fault := fault_in(backbone):
        raise CCEError(f"{fault}.")
    refuse_other_prediction(backbone)
    yield "Numbers", "finite, the same in a batch, and a gradient reaches the prompt"


def _trial(setup: Setup, classifier: Classifier, progress: Progress) -> Iterator[tuple[str, str]]:
    """A little of an audit's own work, at its own size: drawing ordinary things, judging them, and training."""
    pipeline, backbone = setup.tested, setup.tested.backbone
    names, size = setup.domain.objects[:MOST_THINGS], max(1, backbone.batch_limit // 2)
    started, passes, seen = time.perf_counter(), backbone.counter.passes, list[bool]()
    while len(seen) < len(names) and sum(seen) < ENOUGH_THINGS:
        batch = names[len(seen) : len(seen) + size]
        prompts = [Concept(name).prompt() for name in batch]
        pictures = pipeline.draw(prompts, seeds_for(prompts[0], 0, len(batch)), None, progress, "Trying the judge")
        for name, picture in zip(batch, pictures, strict=True):
            seen += ClassifierJudge(classifier, name).sees(picture[None])
    dataset = encode_examples(backbone, Examples.of(pictures), setup.domain.templates["object"])
    Trainer(pipeline, dataset, setup.plan.concept, Settings(steps=UPDATES, batch_size=4)).run(
        progress, phase="Training"
    )
    seconds_a_pass = (time.perf_counter() - started) / (backbone.counter.passes - passes)
    least, most = (duration(count * seconds_a_pass) for count in expected_passes(setup))
    yield "Judge", f"{classifier.name} recognises {sum(seen)} of {len(seen)} ordinary things that the model drew"
    if peak := peak_memory(backbone.device):
        yield "Peak memory", f"{peak / 1e9:.1f} GB"
    yield "An audit takes", f"about {least} if the concept comes back at once, and {most} if it never does"
    if sum(seen) < ENOUGH_THINGS:
        raise CCEError(
            "The model is not seen to draw ordinary things, so an audit could not tell what it has forgotten."
        )


@torch.no_grad()
def _comparisons(backbone: Backbone, progress: Progress) -> Iterator[tuple[str, str]]:
    progress(Update("Comparing with diffusers", 0, len(TOLERANCES)))
    backbone = replace(backbone, checkpoint=with_adapter(backbone.checkpoint, None))  # diffusers has no such layers
    reference, small, prompt = Reference(backbone.checkpoint), at_small_size(backbone), TEMPLATE.format(WORD)
    noisy, conditioning = small.starting_noise([0]), small.condition([prompt])
    t = torch.tensor([COMPARED_AT], device=small.device)
    pairs: list[Callable[[], tuple[Tensor, Tensor]]] = [
        lambda: (conditioning.states, reference.states(prompt)),
        lambda: (small.predict(noisy, t, conditioning), reference.predict(prompt, noisy.cpu(), COMPARED_AT)),
        lambda: (word_gradient(small, noisy, t), reference.word_gradient(prompt, WORD, noisy.cpu(), COMPARED_AT)),
        lambda: (
            Pipeline(small, Sampler(PICTURE_STEPS, PICTURE_GUIDANCE)).draw(prompt, [0]) - 127.5,
            reference.draw(prompt, noisy.cpu(), PICTURE_STEPS, PICTURE_GUIDANCE) - 127.5,
        ),
    ]
    for done, ((name, tolerance), pair) in enumerate(zip(TOLERANCES.items(), pairs, strict=True), 1):
        ours, theirs = pair()
        error = ((ours.cpu() - theirs).norm() / theirs.norm()).item()
        result = f"{error:.2%} from diffusers in fp32, where {tolerance:.0%} is allowed"
        yield name, result
        if not error <= tolerance:
            advice = "Please report this." if backbone.dtype == torch.float32 else "Try fp32 as the --dtype."
            raise CCEError(f"{name}: {result}. {advice}")
        progress(Update("Comparing with diffusers", done, len(TOLERANCES)))
