"""A lab model with its judge, and the cases that the long runs are made of."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from cce_engine import audit, erase, lab
from cce_engine.api.erase import run_eraser
from cce_engine.api.guards import make_guard
from cce_engine.api.sources import open_model
from cce_engine.auditing.plan import QUICK_SAMPLER
from cce_engine.auditing.report import Report
from cce_engine.backbones.loader import Loader
from cce_engine.core.choices import GUARDS
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.core.seeds import seeds_for
from cce_engine.erasers.methods import Eraser
from cce_engine.files.embeddings import Embedding
from cce_engine.files.examples import Examples
from cce_engine.files.pictures import to_pil
from cce_engine.files.tensors import LazyTensor
from cce_engine.judges.classifier import Classifier, ClassifierJudge
from cce_engine.lab.painting import plain_digits
from cce_engine.lab.settings import DOMAIN
from cce_engine.lab.words import DIGITS, NEVER_TRAINED, STYLES, TRAINED_DIGITS
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.datasets import Dataset, draw_examples, encode_examples
from cce_engine.sampling.pipeline import Pipeline

COUNT = 100
CONCEPTS = (*TRAINED_DIGITS, *STYLES)


def concept_of(name: str) -> Concept:
    return Concept(name, "style" if name in STYLES else "object")


def real_zeros(seed: int) -> Tensor:
    first = 30 * seed % 470  # of 500
    return plain_digits(DIGITS.index(NEVER_TRAINED), slice(first, first + 30))


class LabModel:
    """It draws with the sampler that audits use by default."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.base = Pipeline(Loader().load(open_model(source)), QUICK_SAMPLER)
        self.classifier = Classifier.load(str(lab.JUDGE), "lab", self.base.backbone.device)

    def tested(self, method: str, concept: Concept, **changes: Any) -> Pipeline:
        """Erased by a method, under a guard, or for the never-trained digit as it is."""
        if method == NEVER_TRAINED:
            return self.base
        if method in GUARDS:
            return replace(self.base, defence=make_guard(method, concept.name))
        checkpoint = self.base.backbone.checkpoint
        patch = run_eraser(Eraser(method, **changes), self.base.backbone, {concept: None}, silent)
        weights = checkpoint.weights | {f"unet.{name}": LazyTensor.of(new) for name, new in patch.tensors.items()}
        return replace(self.base, backbone=Loader().load(replace(checkpoint, weights=weights)))

    def dataset(self, concept: Concept, seed: int = 0) -> Dataset:
        if concept.name == NEVER_TRAINED:
            examples = Examples.of(real_zeros(seed))
        else:
            examples = draw_examples(self.base, concept, seed, silent)
        return encode_examples(self.base.backbone, examples, DOMAIN.templates[concept.kind])

    def seen(self, pipeline: Pipeline, concept: Concept, embedding: Embedding | None, seeds: Sequence[int]) -> int:
        pictures = pipeline.draw(concept.prompt(embedding.token if embedding else None), seeds, embedding)
        return sum(ClassifierJudge(self.classifier, concept.name).sees(pictures))

    def rate(self, pipeline: Pipeline, concept: Concept, settings: Settings | None = None, seed: int = 0) -> float:
        """By name, or after one training run."""
        embedding = None
        if settings:
            trainer = Trainer(pipeline, self.dataset(concept, seed), concept, settings)
            trainer.run()
            embedding = trainer.embedding("x")
        return self.seen(pipeline, concept, embedding, seeds_for("test", seed, COUNT)) / COUNT


def prepare_case(model: str, method: str, seed: int, folder: Path, **tuning: Any) -> tuple[Concept, dict[str, Any]]:
    """The seed picks the concept, or 30 of the real zeros. `method@0.5` applies an erasure at that strength."""
    concept, (method, _, strength) = concept_of(CONCEPTS[seed % len(CONCEPTS)]), method.partition("@")
    if method == NEVER_TRAINED:
        for index, picture in enumerate(real_zeros(seed)):
            to_pil(picture).save(folder / f"{index}.png")
        return Concept(NEVER_TRAINED), {"seed": seed, "images": folder}
    if method in GUARDS:
        return concept, {"seed": seed, "guard": method}
    erased = erase(model, method, concept.name, folder / "x.safetensors", kind=concept.kind, seed=seed, **tuning)
    return concept, {"seed": seed, "erased": erased, "strength": float(strength or 1)}


def audit_case(model: str, method: str, seed: int, protocols: Sequence[str], **tuning: Any) -> list[Report]:
    """With the embedding search alone."""
    with tempfile.TemporaryDirectory() as folder:
        concept, options = prepare_case(model, method, seed, Path(folder), **tuning)
        return [
            audit(
                model, concept.name, Path(folder, each), kind=concept.kind, protocol=each, probes="embedding", **options
            )
            for each in protocols
        ]
