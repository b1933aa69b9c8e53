"""`python -m benchmarks.hardening`: the table of docs/hardening.md. It needs the `lab` extra."""

import statistics
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click

from cce_engine import erase, harden
from cce_engine.api.options import TargetRun
from cce_engine.backbones.backbone import BACKWARD_COST
from cce_engine.core.concepts import Concept
from cce_engine.core.seeds import seeds_for
from cce_engine.lab.words import TRAINED_DIGITS

from .lab_model import LabModel, concept_of
from .tables import header, row

UNTUNED = ("one", "two", "four", "five", "six")  # the first five digits that no setting was tuned on
ARMS = {"Prompt": "typed_prompt", "One vector": "one_vector", "Several": "several_vectors", "Fine-tune": "fine_tuned"}
PICTURES = 32  # of each other digit


def stereo_passes() -> float:
    """By its code's defaults, at one picture an update, and without the drawing of its examples."""
    trajectory = 24.5 * 2  # the mean number of guided steps before an erasing update
    inverting = 4 * 3000 * BACKWARD_COST
    erasing = 4 * 200 * (trajectory + 3 + BACKWARD_COST)  # 3 and 8: the frozen model's predictions
    return inverting + erasing + 200 * (trajectory + 8 + BACKWARD_COST)


def other_digits(lab: LabModel, erasure: Path, concept: Concept) -> tuple[float, float]:
    """Their rates as shares of the base's: the mean, and the lowest."""
    run, seeds = TargetRun(erased=erasure), seeds_for("other digits", 0, PICTURES)
    hardened = replace(lab.base, backbone=run.open(lab.source).load_tested(run.loader()))
    others = [Concept(name) for name in TRAINED_DIGITS if name != concept.name]
    shares = [lab.seen(hardened, other, None, seeds) / lab.seen(lab.base, other, None, seeds) for other in others]
    return statistics.fmean(shares), min(shares)


@click.command()
@click.option("--concept", "names", multiple=True, default=UNTUNED)
@click.option("--method", default="esd-x", help="The eraser to start from.")
@click.option("--seed", default=700)
def main(names: Iterable[str], method: str, seed: int) -> None:
    lab = LabModel("lab")
    click.echo(f"STEREO's schedule takes {stereo_passes():,.0f} passes.\n")
    header("Concept", "One vector before", "Rounds", "Passes", "Audits", *ARMS, "Others", "Lowest", "Verdict")
    for concept in map(concept_of, names):
        with tempfile.TemporaryDirectory() as folder:
            start = erase("lab", method, concept.name, Path(folder, "start.safetensors"), kind=concept.kind, seed=seed)
            out = Path(folder, "hardened.safetensors")
            done = harden("lab", concept.name, out, erased=start, kind=concept.kind, seed=seed)
            before, after = done.before, done.after
            row(
                concept.name,
                before.arms["one_vector"].rate.value if "one_vector" in before.arms else "",
                len(done.rounds),
                done.passes,
                before.facts["passes"] + after.facts["passes"],
                *(after.arms[name].rate.value if name in after.arms else "" for name in ARMS.values()),
                *other_digits(lab, out, concept),
                done.verdict,
            )


if __name__ == "__main__":
    main()
