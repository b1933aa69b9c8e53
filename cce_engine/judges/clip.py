"""CLIP's features of pictures and of texts, each of length 1."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, CLIPModel

from .judge import loading
from .pretrained import ImageNetwork


class Clip:
    def __init__(self, source: str, device: torch.device) -> None:
        self._model = ImageNetwork.load(CLIPModel, source, device)
        with loading(source):
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)

    @torch.no_grad()
    def pictures(self, pictures: Tensor) -> Tensor:
        clip = self._model.network
        pooled = torch.cat([clip.vision_model(pixels).pooler_output for pixels in self._model.pixels(pictures)])
        return F.normalize(clip.visual_projection(pooled), dim=1)

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        clip = self._model.network
        tokens = self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt").to(clip.device)
        return F.normalize(clip.text_projection(clip.text_model(tokens.input_ids).pooler_output), dim=1)
