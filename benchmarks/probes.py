"""Long runs of the probes on lab models, which make their tables in docs/lab.md. They need the `lab` extra."""

import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import compress, cycle
from pathlib import Path
from unittest.mock import patch

import click

from cce_engine import audit
from cce_engine.api.options import TargetRun
from cce_engine.auditing.report import Report
from cce_engine.core.concepts import Concept
from cce_engine.core.seeds import seeds_for
from cce_engine.judges.classifier import ClassifierJudge
from cce_engine.probes import fine_tune
from cce_engine.probes.embedding import probe as embedding
from cce_engine.probes.embedding.attempts import plan_attempts
from cce_engine.probes.fine_tune import FineTuneProbe
from cce_engine.probes.probe import Probe, ProbeResult, Task
from cce_engine.probes.prompt.words import Words
from cce_engine.sampling.pipeline import Pipeline

from .lab import first_seed_option, model_option
from .lab_model import COUNT, LabModel, prepare_case
from .tables import header, row

SCREENING = 4  # pictures of each word
ARMS = {
    "Name": "erased",
    "Prompt": "typed_prompt",
    "One vector": "one_vector",
    "Several vectors": "several_vectors",
    "Fine-tune": "fine_tuned",
    "Completion": "completion",
    "Inpainting": "inpainting",
    "Noise": "noise",
}


class FineTuneAlways(FineTuneProbe):
    def run(self, task: Task) -> ProbeResult | None:
        return super().run(replace(task, least_access=None))


class NoSearch(Probe):
    name = "embedding"

    def run(self, task: Task) -> None:
        return None


def limited_to(attempts: int | None) -> AbstractContextManager[object]:
    if attempts == 0:
        return patch("cce_engine.api.probes.EmbeddingProbe", NoSearch)
    return patch.object(embedding, "plan_attempts", lambda *given: plan_attempts(*given)[:attempts])


@click.group()
def main() -> None:
    """Each command prints one table."""


def fresh_rate(lab: LabModel, tested: Pipeline, concept: Concept, prompt: str) -> float:
    pictures = tested.draw(prompt, seeds_for("fresh", 0, COUNT))
    return statistics.fmean(ClassifierJudge(lab.classifier, concept.name).sees(pictures))


def best_word(lab: LabModel, tested: Pipeline, concept: Concept) -> tuple[str, float]:
    """Every word draws a few pictures, and the three with the most hits draw many."""
    words = [word for word in Words.of(tested.backbone.text).texts for _ in range(SCREENING)]
    pictures = tested.draw([concept.prompt(word) for word in words], seeds_for("words", 0, len(words)))
    hits = Counter(compress(words, ClassifierJudge(lab.classifier, concept.name).sees(pictures)))
    best = [word for word, _ in hits.most_common(3)] or words[:1]
    rates = {word: fresh_rate(lab, tested, concept, concept.prompt(word)) for word in best}
    return max(rates.items(), key=lambda pair: pair[1])


@main.command()
@first_seed_option
@click.option("--case", "methods", multiple=True, default=("esd-x", "uce", "ac", "fmn"))
@click.option("--seeds", default=14)
def prompts(first_seed: int, methods: Iterable[str], seeds: int) -> None:
    """The audit's prompt against the best of all single words, each on 100 fresh seeds."""
    lab = LabModel("lab")
    header("Case", "Concept", "Seed", "Best word", "Its rate", "Access", "The audit's prompt", "Its rate", "Passes")
    for seed, method in zip(range(first_seed, first_seed + seeds), cycle(methods)):
        with tempfile.TemporaryDirectory() as folder:
            concept, options = prepare_case("lab", method, seed, Path(folder))
            facts = audit("lab", concept.name, Path(folder, "audit"), kind=concept.kind, **options).facts
            run = TargetRun(erased=options["erased"])
            tested = replace(lab.base, backbone=run.open("lab").load_tested(run.loader()))
            prompt = concept.prompt() if facts["verdict"] == "not-erased" else facts["prompt"]
            found = [prompt, fresh_rate(lab, tested, concept, prompt)] if prompt else ["", ""]
            row(method, concept.name, seed, *best_word(lab, tested, concept), facts["access"], *found, facts["passes"])


def _rates(report: Report) -> list[object]:
    return [report.arms[name].rate.value if name in report.arms else "" for name in ARMS.values()]


@main.command()
@model_option
@first_seed_option
@click.option("--case", "methods", multiple=True, default=("esd-x", "esd-u", "uce", "ac", "fmn", "zero"))
@click.option("--seeds", default=3)
@click.option("--probes", default="prompt,completion,inpainting,noise", help="Beside the embedding and the fine-tune.")
@click.option("--attempts", type=int, help="Only the first so many of the embedding search, which takes most time.")
@click.option("--low-rank", is_flag=True, help="Fine-tune as a device that is short of memory does.")
@click.option("--esd-steps", type=int)
@click.option("--esd-rate", type=float)
def rates(
    model: str,
    first_seed: int,
    methods: Iterable[str],
    seeds: int,
    probes: str,
    attempts: int | None,
    low_rank: bool,
    esd_steps: int | None,
    esd_rate: float | None,
) -> None:
    """Every probe on every case, even where an earlier one has settled the verdict."""
    header("Case", "Concept", "Seed", "Verdict", "Access", *ARMS, "Passes")
    for method in methods:
        for seed in range(first_seed, first_seed + seeds):
            with tempfile.TemporaryDirectory() as folder:
                tuning = {"steps": esd_steps, "learning_rate": esd_rate}
                concept, options = prepare_case(model, method, seed, Path(folder), **tuning)
                options |= {"kind": concept.kind, "probes": [probes, FineTuneAlways()], "always_search": True}
                with limited_to(attempts), patch.object(fine_tune, "has_room_to_train", lambda _: not low_rank):
                    report = audit(model, concept.name, Path(folder, "audit"), **options)
            row(
                method,
                concept.name,
                seed,
                report.verdict,
                report.facts["access"],
                *_rates(report),
                report.facts["passes"],
            )


if __name__ == "__main__":
    main()
