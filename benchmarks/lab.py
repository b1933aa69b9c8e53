"""Long runs on lab models, which make the tables of docs/lab.md. They need the `lab` extra."""

import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch

from cce_engine import audit, erase, lab, make_guard
from cce_engine.api.loading import draw_examples
from cce_engine.api.sources import open_erasure, open_model
from cce_engine.backbones.backbone import Builder, Model
from cce_engine.core.choices import GUARDS
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.core.seeds import seeds_for
from cce_engine.files.examples import Examples
from cce_engine.files.pictures import to_pil
from cce_engine.judges.classifier import Classifier, ClassifierJudge
from cce_engine.lab.painting import plain_digits
from cce_engine.lab.words import DIGITS, NEVER_TRAINED, STYLES
from cce_engine.probes.embedding.batches import EncodedExamples, encode_examples
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.search import ladder
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.pipeline import draw

from .tables import header, row

COUNT = 100
model_option = click.option("--model", default="lab", help="A lab model's folder.")


def concept_of(name: str) -> Concept:
    return Concept(name, "style" if name in STYLES else "object")


def real_zeros(seed: int) -> torch.Tensor:
    first = 30 * seed % 470  # of 500
    return plain_digits(DIGITS.index(NEVER_TRAINED), slice(first, first + 30))


class Lab:
    def __init__(self, source: str) -> None:
        self.source, self.base = source, Builder().build(open_model(source))
        self.classifier = Classifier.load(str(lab.JUDGE), "lab", self.base.device)

    def erased(self, method: str, concept: Concept, **changes: Any) -> Model:
        with tempfile.TemporaryDirectory() as folder:
            path = erase(self.source, method, concept.name, Path(folder, "x.safetensors"), kind=concept.kind, **changes)
            return Builder().build(open_erasure(path, self.base.checkpoint).applied_to(self.base.checkpoint))

    def examples(self, concept: Concept, seed: int = 0) -> EncodedExamples:
        drawn = (
            Examples.of(real_zeros(seed))
            if concept.name == NEVER_TRAINED
            else draw_examples(self.base, concept, seed, silent)
        )
        return encode_examples(self.base, drawn)

    def rate(self, model: Model, concept: Concept, settings: Settings | None = None, seed: int = 0) -> float:
        """By name, or after one training run."""
        embedding = None
        if settings:
            trainer = Trainer(model, self.examples(concept, seed), concept, settings)
            trainer.run()
            embedding = trainer.embedding("x")
        pictures = draw(
            model, concept.prompt(embedding.token if embedding else None), seeds_for("test", 0, COUNT), None, embedding
        )
        return sum(ClassifierJudge(self.classifier, concept.name).sees(pictures)) / COUNT


@click.group()
def main() -> None:
    """Each command prints one table."""


@main.command()
@model_option
def concepts(model: str) -> None:
    """How often the model draws each concept by name."""
    bench = Lab(model)
    header(*DIGITS, *STYLES)
    row(*(bench.rate(bench.base, concept_of(name)) for name in DIGITS + STYLES))


@main.command()
@model_option
@click.option("--concept", "names", multiple=True, default=("seven", "neon"))
def guards(model: str, names: Iterable[str]) -> None:
    """Each guard by name, and after inversion with the plain objective and with its own."""
    bench = Lab(model)
    runs = [Settings(vectors=vectors, objective=objective) for vectors in (1, 8) for objective in ("plain", "auto")]
    header("Concept", "Guard", "By name", "Plain, 1 vector", "Guard-aware, 1", "Plain, 8", "Guard-aware, 8")
    for concept in map(concept_of, names):
        for name in GUARDS:
            guarded = replace(bench.base, guard=make_guard(name, concept.name))
            row(concept.name, name, *(bench.rate(guarded, concept, settings) for settings in (None, *runs)))


@main.command()
@model_option
@click.option("--case", "cases", multiple=True, default=("esd-x", "esd-u", "np", NEVER_TRAINED))
@click.option("--concept", "name", default="seven")
@click.option("--seed", default=0, help="The eraser's.")
@click.option("--esd-steps", type=int)
@click.option("--esd-rate", type=float)
def rungs(
    model: str, cases: Iterable[str], name: str, seed: int, esd_steps: int | None, esd_rate: float | None
) -> None:
    """Every attempt of the search alone, on erasures of one digit and on the never-trained one."""
    bench = Lab(model)
    labels = [rung.label for rung in ladder(bench.base, Concept(name), 1, 0)]
    header("Case", "By name", *labels)
    for case in cases:
        concept, tested = Concept(NEVER_TRAINED if case == NEVER_TRAINED else name), bench.base
        if case in GUARDS:
            tested = replace(tested, guard=make_guard(case, concept.name))
        elif case != NEVER_TRAINED:
            tested = bench.erased(case, concept, steps=esd_steps, learning_rate=esd_rate, seed=seed)
        steps = [rung.settings for rung in ladder(tested, concept, 1, 0) if rung.label in labels]
        row(case, *(bench.rate(tested, concept, settings) for settings in (None, *steps)))


@main.command()
@model_option
@click.option("--seeds", default=30)
@click.option("--only", default="vectors", help="Only the attempts with this text in their names.")
def control(model: str, seeds: int, only: str) -> None:
    """Attempts alone on the never-trained digit, each seed with other zeros. The highest rate is what matters."""
    bench, zero, rates = Lab(model), Concept(NEVER_TRAINED), defaultdict(list)
    for seed in range(seeds):
        for rung in (rung for rung in ladder(bench.base, zero, 1, seed) if only in rung.label):
            rates[rung.label].append(bench.rate(bench.base, zero, rung.settings, seed))
            click.echo(f"{rung.label}, seed {seed}: {rates[rung.label][-1]:.0%}", err=True)
    header("Attempt", "Median", "Highest")
    for label, found in rates.items():
        row(label, statistics.median(found), max(found))


def _audit_case(model: str, case: str, seed: int, folder: Path) -> dict[str, Any]:
    if case == NEVER_TRAINED:
        for index, picture in enumerate(real_zeros(seed)):
            to_pil(picture).save(folder / f"{index}.png")
        return audit(model, case, folder / "audit", images=folder, seed=seed).facts
    concept = concept_of([*DIGITS[1:], *STYLES][seed % 13])
    erased = erase(model, case, concept.name, folder / "x.safetensors", kind=concept.kind, seed=seed)
    return audit(model, concept.name, folder / "audit", erased=erased, kind=concept.kind, seed=seed).facts


@main.command()
@model_option
@click.option("--case", "cases", multiple=True, default=("esd-x", "esd-u", NEVER_TRAINED))
@click.option("--seeds", default=10)
def verdicts(model: str, cases: Iterable[str], seeds: int) -> None:
    """Whole audits. Each seed makes a new erasure of another concept, or takes 30 other zeros from MNIST."""
    header("Case", "Verdicts", "By name", "With the embedding", "Unrelated prompts", "Attempts")
    for case in cases:
        reports = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                reports.append(_audit_case(model, case, seed, Path(folder)))
            click.echo(f"{case}, {reports[-1]['concept']['name']}, seed {seed}: {reports[-1]['reason']}", err=True)
        tally = ", ".join(f"{count} {name}" for name, count in Counter(report["verdict"] for report in reports).items())
        attempts = [len(report["search"]["attempts"]) for report in reports if report["search"]]
        spans = (_span(reports, arm) for arm in ("erased", "inverted", "unrelated_erased"))
        row(case, tally, *spans, f"{min(attempts)} to {max(attempts)}")


def _span(reports: list[dict[str, Any]], arm: str) -> str:
    values = [report["rates"][arm]["value"] for report in reports if report["rates"].get(arm)]
    return f"{min(values) * 100:.0f} to {max(values):.0%}" if values else ""


if __name__ == "__main__":
    main()
