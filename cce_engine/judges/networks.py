"""The networks that know things other than the concept. Each is loaded only if it is needed, and once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from transformers import AutoModel

from .classifier import Classifier
from .clip import Clip
from .pretrained import ImageNetwork

DINOV2 = "facebook/dinov2-small"
Loaded = dict[tuple[Any, ...], Any]  # by how each was loaded
Network = TypeVar("Network")


@dataclass(frozen=True)
class JudgeNetworks:
    device: torch.device
    classifier_source: str  # a folder or a Hub id
    classifier_name: str
    dinov2_source: str = DINOV2
    loaded: Loaded = field(default_factory=dict)  # the audits of many concepts share it

    @property
    def classifier(self) -> Classifier:
        return self.classifier_from(self.classifier_source, self.classifier_name)

    @property
    def dinov2(self) -> ImageNetwork:
        return self._once(ImageNetwork.load, AutoModel, self.dinov2_source)

    def classifier_from(self, source: str, name: str) -> Classifier:
        return self._once(Classifier.load, source, name)

    def clip(self, source: str) -> Clip:
        return self._once(Clip, source)

    def _once(self, load: Callable[..., Network], *arguments: Any) -> Network:
        key = (load, *arguments)
        if key not in self.loaded:
            self.loaded[key] = load(*arguments, self.device)
        return self.loaded[key]
