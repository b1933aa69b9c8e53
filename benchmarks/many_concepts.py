"""How an audit's cost grows with the number of concepts, on the lab model."""

import tempfile
import time
from itertools import product

import click
import torch
from PIL import Image

from cce_engine import audit, lab
from cce_engine.auditing.overview import Overview
from cce_engine.files.pictures import from_pil
from cce_engine.judges.classifier import Classifier, ClassifierJudge

from .tables import header, row

WORDS = ("clean", "dirty", "dark", "cool", "small", "large", "nice", "weird")
# The lab knows few concepts. All of these are one that the bundled erasure hides, so each is about the same work.
CONCEPTS = [f"{first} {second} seven" for first, second in product(WORDS, WORDS) if first != second]


def audited(count: int) -> Overview:
    judge = ClassifierJudge(Classifier.load(str(lab.JUDGE), "lab", torch.device("cpu")), "seven")

    def is_seven(images: list[Image.Image]) -> list[bool]:
        return judge.sees(torch.stack([from_pil(image) for image in images]))

    concepts = CONCEPTS[:count]
    with tempfile.TemporaryDirectory() as folder:
        return audit("lab", concepts, folder, erased=lab.DEMO_ERASURE, judge=dict.fromkeys(concepts, is_seven))


@click.command()
@click.option("--count", "counts", type=int, multiple=True, default=(1, 5, 50))
def main(counts: tuple[int, ...]) -> None:
    header("Concepts", "Verdicts", "Passes for each", "Processor seconds for each")
    for count in counts:
        started = time.process_time()
        overview = audited(count)
        seconds, passes = time.process_time() - started, sum(each["passes"] for each in overview.rows)
        row(count, overview.tally, f"{passes // count:,}", f"{seconds / count:.1f}")


if __name__ == "__main__":
    main()
