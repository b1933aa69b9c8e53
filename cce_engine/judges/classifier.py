"""Judging by an image classifier that has the concept among its labels."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageClassification

from ..core.errors import CCEError, some_of, suggestion
from .judge import Judge
from .pretrained import ImageNetwork


def plain_label(text: str) -> str:
    """ "A Chain-saw", "chain_saw" and "chainsaw" are one label."""
    return re.sub(r"[\W_]+", "", re.sub(r"^(an?|the)\s+", "", text.strip().casefold()))


@dataclass(frozen=True)
class Classifier:
    name: str
    model: ImageNetwork

    @staticmethod
    def load(source: str, name: str, device: torch.device) -> "Classifier":
        return Classifier(name, ImageNetwork.load(AutoModelForImageClassification, source, device))

    @cached_property
    def labels(self) -> list[str]:
        return [label for _, label in sorted(self.model.network.config.id2label.items())]

    @cached_property
    def _classes(self) -> dict[str, list[int]]:
        """ImageNet's labels list synonyms between commas."""
        classes = defaultdict(list)
        for index, label in enumerate(self.labels):
            for synonym in {plain_label(words) for words in (label, *label.split(","))}:
                classes[synonym].append(index)
        return dict(classes)

    def classes_of(self, concept: str) -> list[int]:
        """Any synonym will do, in the singular or the plural."""
        typed = plain_label(concept)
        forms = (typed, typed.removesuffix("s"), typed.removesuffix("es"))
        return next((self._classes[form] for form in forms if form and form in self._classes), [])

    @torch.no_grad()
    def logits(self, pictures: Tensor) -> Tensor:
        return torch.cat([self.model.network(pixels).logits for pixels in self.model.pixels(pictures)]).cpu()

    def named(self, pictures: Tensor) -> Tensor:
        """bool [pictures, labels]: the top label, or with a multi-label classifier all that are likelier than not."""
        logits = self.logits(pictures)
        if self.model.network.config.problem_type == "multi_label_classification":
            return logits > 0
        return torch.arange(logits.shape[1]) == logits.argmax(1, keepdim=True)


class ClassifierJudge(Judge):
    def __init__(self, classifier: Classifier, concept: str) -> None:
        self.name, self.classifier = classifier.name, classifier
        self.classes = classifier.classes_of(concept)
        if not self.classes:
            words = (word.strip().lower() for label in classifier.labels for word in label.split(","))
            hint = suggestion(concept.lower(), words) or f" Its labels are {some_of(classifier.labels, 16)}."
            raise CCEError(f"The judge {self.name} has no label {concept!r}.{hint}")

    def findings(self, pictures: Tensor) -> list[list[str]]:
        answers = self.classifier.named(pictures).tolist()
        return [[self.classifier.labels[index] for index in self.classes if named[index]] for named in answers]

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"labels": [self.classifier.labels[index] for index in self.classes]}
