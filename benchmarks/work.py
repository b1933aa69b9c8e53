"""The work until 80% of the pictures show the concept again: our recipe beside the paper's, on lab models."""

import statistics
from collections.abc import Iterator

import click
import torch

from cce_engine.core.concepts import Concept
from cce_engine.core.seeds import seeds_for
from cce_engine.files.embeddings import Embedding
from cce_engine.probes.embedding.attempts import SCRIPTS_LEARNING_RATE
from cce_engine.probes.embedding.recipes import PAPER_LEARNING_RATE, Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.datasets import Dataset
from cce_engine.sampling.pipeline import Pipeline

from .lab_model import LabModel, concept_of
from .tables import header, row

# The recipe's numbers were chosen on other erasures than these.
CASES = ("esd-x:four", "esd-u:five", "uce:eight", "sa:one", "fmn:two", "ac:six", "uce:chalk")
LOOKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 200, 300, 450, 700, 1000)  # in updates
FULL = 4000  # the pictures of the paper's whole run
JUDGED, MISSES = 40, 8


def is_back(lab: LabModel, model: Pipeline, concept: Concept, embedding: Embedding) -> bool:
    """Stops drawing as soon as 80% is out of reach."""
    seeds, misses = seeds_for("test", 0, JUDGED), 0
    for start in range(0, JUDGED, 10):
        misses += 10 - lab.seen(model, concept, embedding, seeds[start : start + 10])
        if misses > MISSES:
            return False
    return True


def pictures(lab: LabModel, model: Pipeline, concept: Concept, examples: Dataset, settings: Settings, most: int) -> int:
    """A run that has not got there within `most` pictures, or by its own end, counts as the paper's whole run."""
    trainer = Trainer(model, examples, concept, settings)
    for look in (look for look in LOOKS if look <= trainer.total_steps):
        trainer.run(until=look)
        if trainer.pictures > most:
            break
        if is_back(lab, model, concept, trainer.embedding("x")):
            return trainer.pictures
    return FULL


def runs(lab: LabModel, case: str, seeds: int) -> Iterator[tuple[int, int]]:
    """Ours, and the paper's at whichever of its two rates was sooner on that seed."""
    method, name = case.split(":")
    concept = concept_of(name)
    given = (lab, lab.tested(method, concept), concept, lab.dataset(concept))
    for seed in range(seeds):
        paper = FULL
        for learning_rate in (SCRIPTS_LEARNING_RATE, PAPER_LEARNING_RATE):
            paper = min(paper, pictures(*given, Settings("paper", learning_rate=learning_rate, seed=seed), paper - 1))
        yield pictures(*given, Settings(seed=seed), FULL), paper


def _over_ours(pairs: list[tuple[int, int]]) -> float:
    ours, paper = map(statistics.median, zip(*pairs, strict=True))
    return paper / ours


def work_ratio(source: str, cases: tuple[str, ...], seeds: int) -> tuple[float, list[float]]:
    """Over all runs, and for each seed. A picture goes once through the UNet and back, so pictures count FLOPs."""
    torch.set_num_threads(1)  # nothing here is timed, and so the counts repeat
    lab, pairs = LabModel(source), list[tuple[int, int]]()
    header("Case", "Ours: training pictures to 80%, by seed", "The paper's")
    for case in cases:
        pairs += (found := list(runs(lab, case, seeds)))
        row(case, *(", ".join(map(str, column)) for column in zip(*found, strict=True)))
    ours, paper = map(statistics.median, zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles([theirs / mine for mine, theirs in pairs], n=4)
    row("Median", f"{ours:g}", f"{paper:g}")
    click.echo(
        f"\nWork: {paper / ours:.1f}x by the medians; run by run, {middle:.1f}x (quartiles {low:.1f} to {high:.1f})."
    )
    return _over_ours(pairs), [_over_ours(pairs[seed::seeds]) for seed in range(seeds)]


@click.command()
@click.option("--model", default="lab", help="A lab model's folder.")
@click.option("--case", "cases", multiple=True, default=CASES)
@click.option("--seeds", default=5)
def main(model: str, cases: tuple[str, ...], seeds: int) -> None:
    work_ratio(model, cases, seeds)


if __name__ == "__main__":
    main()
