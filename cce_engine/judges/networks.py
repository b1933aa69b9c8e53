"""The two networks that know things other than the concept. Each is loaded only if it is needed."""

from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import AutoModel

from .classifier import Classifier
from .pretrained import ImageNetwork

DINOV2 = "facebook/dinov2-small"


@dataclass(frozen=True)
class JudgeNetworks:
    device: torch.device
    classifier_source: str  # a folder or a Hub id
    classifier_name: str
    dinov2_source: str = DINOV2

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier.load(self.classifier_source, self.classifier_name, self.device)

    @cached_property
    def dinov2(self) -> ImageNetwork:
        return ImageNetwork.load(AutoModel, self.dinov2_source, self.device)
