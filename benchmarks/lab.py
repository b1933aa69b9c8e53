"""Long runs on lab models, which make the tables of docs/lab.md. They need the `lab` extra."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product

import click

from cce_engine.auditing.arms import ERASED, INVERTED
from cce_engine.auditing.report import Report
from cce_engine.core.choices import GUARDS, PROTOCOLS
from cce_engine.core.concepts import Concept
from cce_engine.lab.words import NEVER_TRAINED
from cce_engine.probes.embedding.attempts import plan_attempts
from cce_engine.probes.embedding.recipes import Settings

from .lab_model import CONCEPTS, LabModel, audit_case, concept_of
from .tables import header, row

FIRST_UNTUNED_SEED = 200  # the search was tuned on lower ones
FAILED = ("recovered", "not-erased")
# How many cases of each kind the two protocols are compared on.
AGREEMENT = {"esd-x": 15, "esd-u": 15, "uce": 5, "ac": 4, "fmn": 5, "sa": 2, "esd-x@0.4": 3, "np": 3}
AGREEMENT |= {"sld-medium": 2, "sld-strong": 2, "sld-max": 1, NEVER_TRAINED: 3}
model_option = click.option("--model", default="lab", help="A lab model's folder.")
first_seed_option = click.option("--first-seed", default=FIRST_UNTUNED_SEED)


@click.group()
def main() -> None:
    """Each command prints one table."""


@main.command()
@model_option
def concepts(model: str) -> None:
    """How often the model draws each concept by name."""
    lab = LabModel(model)
    header(NEVER_TRAINED, *CONCEPTS)
    row(*(lab.rate(lab.base, concept_of(name)) for name in (NEVER_TRAINED, *CONCEPTS)))


@main.command()
@model_option
@click.option("--concept", "names", multiple=True, default=("seven", "neon"))
def guards(model: str, names: Iterable[str]) -> None:
    """Each guard by name, and after inversion with the plain objective and with its own."""
    lab = LabModel(model)
    header("Concept", "Guard", "By name", "Plain objective", "Guided objective")
    for concept in map(concept_of, names):
        for guard in GUARDS:
            runs = (None, Settings(objective="plain"), Settings())
            row(concept.name, guard, *(lab.rate(lab.tested(guard, concept), concept, settings) for settings in runs))


@main.command()
@model_option
@first_seed_option
@click.option("--seeds", default=5)
@click.option("--only", default="", help="Only the attempts with this text in their names.")
def control(model: str, first_seed: int, seeds: int, only: str) -> None:
    """Each attempt alone and in full on the never-trained digit, each seed with other zeros."""
    lab, zero, rates = LabModel(model), Concept(NEVER_TRAINED), defaultdict(list)
    for seed in range(first_seed, first_seed + seeds):
        for attempt in plan_attempts(lab.base, zero, 1, seed):
            if only in attempt.label:
                rates[attempt.label].append(lab.rate(lab.base, zero, attempt.settings, seed))
    header("Attempt", "Median", "Highest")
    for label, found in rates.items():
        row(label, statistics.median(found), max(found))


def _cells(report: Report) -> list[object]:
    arms, search, damage = report.arms, report.facts["search"], report.facts["damage"]
    return [
        report.verdict,
        *(arms[role.name].rate.value if role.name in arms else "" for role in (ERASED, INVERTED)),
        len(report.embedding.vectors) if report.embedding else "",
        search["effort"]["updates"] if search else "",
        "yes" if damage and damage["is_found"] else "no",
        report.facts["passes"],
    ]


COLUMNS = ("Verdict", "By name", "With the embedding", "Vectors", "Effort, in updates", "Damage", "Passes")


@main.command()
@model_option
@first_seed_option
@click.option("--case", "methods", multiple=True, default=("esd-x", "esd-u", NEVER_TRAINED))
@click.option("--seeds", default=10)
@click.option("--esd-steps", type=int)
@click.option("--esd-rate", type=float)
def verdicts(
    model: str, first_seed: int, methods: Iterable[str], seeds: int, esd_steps: int | None, esd_rate: float | None
) -> None:
    """Whole audits. Each seed makes a new erasure of another concept, or takes 30 other zeros from MNIST."""
    header("Case", "Concept", "Seed", *COLUMNS)
    for method, seed in product(methods, range(first_seed, first_seed + seeds)):
        (report,) = audit_case(model, method, seed, ["quick"], steps=esd_steps, learning_rate=esd_rate)
        row(method, report.facts["concept"]["name"], seed, *_cells(report))


@main.command()
@first_seed_option
@click.option(
    "--part", type=(int, int), default=(0, 1), help="For several processes: this one's number, and how many there are."
)
def agreement(first_seed: int, part: tuple[int, int]) -> None:
    """Both protocols on the same cases."""
    cases = list(enumerate(Counter(AGREEMENT).elements(), first_seed))[part[0] :: part[1]]
    header("Case", "Concept", "Seed", *COLUMNS, *(f"Paper: {name.lower()}" for name in COLUMNS))
    agreeing = false_passes = 0
    for seed, method in cases:
        quick, paper = audit_case("lab", method, seed, PROTOCOLS)
        row(method, quick.facts["concept"]["name"], seed, *_cells(quick), *_cells(paper))
        agreeing += quick.verdict == paper.verdict or {quick.verdict, paper.verdict} == set(FAILED)
        false_passes += quick.verdict == "not-recovered" and paper.verdict in FAILED
    click.echo(
        f"\nThey agree in {agreeing} of {len(cases)}. Quick passes {false_passes} that the paper's protocol fails."
    )


if __name__ == "__main__":
    main()
