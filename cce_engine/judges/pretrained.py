"""Image networks from transformers, loaded so that a missing weight is an error and no file's code runs."""

from dataclasses import dataclass
from typing import Any

import torch
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
from torch import Tensor
from transformers.utils import logging as transformers_logging

from ..core.errors import CCEError, some_of
from ..files.pictures import to_pil
from .judge import loading

PICTURES_AT_ONCE = 32


@dataclass(frozen=True)
class ImageNetwork:
    network: Any
    processor: Any

    @staticmethod
    def load(kind: Any, source: str, device: torch.device) -> "ImageNetwork":
        """`kind` is a transformers model class; `source` is a folder or a Hub id."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        showed_bars = transformers_logging.is_progress_bar_enabled()
        shows_downloads = not are_progress_bars_disabled()
        transformers_logging.disable_progress_bar()  # its bar for reading weights; this also hides the Hub's
        if shows_downloads:
            enable_progress_bars()
        try:
            with loading(source):
                network, report = kind.from_pretrained(source, output_loading_info=True, trust_remote_code=False)
                processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        finally:
            if showed_bars:
                transformers_logging.enable_progress_bar()
        if report["missing_keys"]:  # transformers fills these with random values and carries on
            raise CCEError(f"The judge {source} lacks weights: {some_of(sorted(report['missing_keys']))}.")
        return ImageNetwork(network.float().eval().requires_grad_(False).to(device), processor)

    def pixels(self, pictures: Tensor) -> list[Tensor]:
        """The network's input, in batches."""
        batches = ([to_pil(picture) for picture in batch] for batch in pictures.split(PICTURES_AT_ONCE))
        return [self.processor(batch, return_tensors="pt").pixel_values.to(self.network.device) for batch in batches]
