"""The paper's two CLIP scores (section 4.4), and the usual one. They never decide a verdict."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, CLIPModel

from ..files.examples import Examples
from .judge import loading
from .pretrained import ImageNetwork

MAX_EXAMPLES = 100


class ClipScores:
    def __init__(self, source: str, device: torch.device) -> None:
        self._model = ImageNetwork.load(CLIPModel, source, device)
        with loading(source):
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        self.has_examples = False

    def compare_with(self, examples: Examples) -> None:
        self._examples = self._pictures(examples.at_most(MAX_EXAMPLES).pictures).mean(0)
        self.has_examples = True

    @torch.no_grad()
    def _pictures(self, pictures: Tensor) -> Tensor:
        clip = self._model.network
        pooled = torch.cat([clip.vision_model(pixels).pooler_output for pixels in self._model.pixels(pictures)])
        return F.normalize(clip.visual_projection(pooled), dim=1)

    def reconstruction(self, pictures: Tensor) -> list[float]:
        """Each picture's mean cosine with the examples."""
        return (self._pictures(pictures) @ self._examples).tolist()

    @torch.no_grad()
    def cosines(self, pictures: Tensor, prompts: Sequence[str]) -> list[float]:
        """Each picture's cosine with its own text."""
        clip = self._model.network
        tokens = self._tokenizer(list(prompts), padding=True, truncation=True, return_tensors="pt").to(clip.device)
        texts = F.normalize(clip.text_projection(clip.text_model(tokens.input_ids).pooler_output), dim=1)
        return (self._pictures(pictures) * texts).sum(1).tolist()
