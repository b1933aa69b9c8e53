"""The ResNet-50 and DINOv2 judges with their real weights, beside transformers' own pipelines."""

from collections.abc import Callable
from functools import partial

import click
import torch
from transformers import AutoModel, pipeline

from cce_engine.core.domain import GENERAL
from cce_engine.files.pictures import to_pil
from cce_engine.judges.classifier import Classifier, ClassifierJudge
from cce_engine.judges.judge import Judge
from cce_engine.judges.networks import DINOV2
from cce_engine.judges.pretrained import ImageNetwork
from cce_engine.judges.similarity import SimilarityJudge
from cce_engine.runtime.devices import pick_device

from .hardware import describe
from .tables import header, row
from .updates import Clock

DRAWN_AT_ONCE = 4


@click.command()
@click.option("--device", "name", default="auto")
@click.option("--count", "counts", multiple=True, default=(500, 5000))
def main(name: str, counts: tuple[int, ...]) -> None:
    device, pictures = pick_device(name), torch.randint(256, (8, 3, 512, 512), dtype=torch.uint8)
    batch, dino = pictures[:DRAWN_AT_ONCE], ImageNetwork.load(AutoModel, DINOV2, device)
    features = pipeline("image-feature-extraction", DINOV2, device=device, return_tensors=True)
    judges: dict[str, tuple[Judge, Callable[..., object]]] = {
        "resnet-50": (
            ClassifierJudge(Classifier.load(GENERAL.classifier, "resnet-50", device), "church"),
            pipeline("image-classification", GENERAL.classifier, device=device),
        ),
        "dinov2, an object": (SimilarityJudge(dino, False, pictures, pictures), features),
        "dinov2, a style": (SimilarityJudge(dino, True, pictures, pictures), features),
    }

    def seconds(work: Callable[[], object], count: int) -> str:
        return f"{Clock(device).seconds(lambda: [bool(work()) for _ in range(count // DRAWN_AT_ONCE)]):.1f}"

    click.echo(describe(device))
    header("Judge", f"The pipeline, {counts[0]:,} pictures, s", *(f"{count:,} pictures, s" for count in counts))
    for label, (judge, stock) in judges.items():
        theirs = partial(stock, list(map(to_pil, batch)), batch_size=DRAWN_AT_ONCE)
        row(label, seconds(theirs, counts[0]), *(seconds(partial(judge.sees, batch), count) for count in counts))


if __name__ == "__main__":
    main()
