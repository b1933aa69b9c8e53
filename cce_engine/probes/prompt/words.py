"""The words of a vocabulary that can be typed, and a shortlist of them that costs no pass of the denoiser."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...backbones.backbone import Backbone
from ...backbones.text import TextEncoder
from ...core.concepts import Concept

ENCODED = 512  # of the words nearest the name's own vectors; to encode all of CLIP's would cost as much as the search
ENCODED_AT_ONCE = 64


@dataclass(frozen=True)
class Words:
    texts: list[str]
    vectors: Tensor  # [words, width]

    @staticmethod
    def of(text: TextEncoder) -> "Words":
        """Each is one token, and tokenises back to it. Only letters and digits, since hosts give signs a meaning."""
        tokenizer, ids = text.tokenizer, range(min(len(text.table), len(text.tokenizer)))
        decoded = [piece.strip() for piece in tokenizer.batch_decode([[index] for index in ids])]
        encoded = tokenizer(decoded, add_special_tokens=False).input_ids
        added = {word.lower() for word in text.added_words}
        kept = [i for i in ids if encoded[i] == [i] and decoded[i].isalnum() and decoded[i] not in added]
        return Words([decoded[index] for index in kept], text.words(kept))

    def nearest(self, vectors: Tensor, count: int) -> list[str]:
        """By cosine with the mean of the vectors."""
        direction = vectors.mean(0).to(self.vectors.device)
        closeness = self.vectors @ direction / self.vectors.norm(dim=1)
        return [self.texts[index] for index in closeness.argsort(descending=True)[:count].tolist()]

    def nearest_in_states(self, backbone: Backbone, concept: Concept, count: int) -> list[str]:
        """Those that, in the name's place, give the prompt the text states most like its own."""
        texts = self.nearest(backbone.text.words(backbone.text.plain_ids(concept.name)), ENCODED)
        own, closeness = backbone.condition([concept.prompt()]).states.flatten(1), []
        for start in range(0, len(texts), ENCODED_AT_ONCE):
            prompts = [concept.prompt(word) for word in texts[start : start + ENCODED_AT_ONCE]]
            closeness.append(torch.cosine_similarity(own, backbone.condition(prompts).states.flatten(1)))
        return [texts[index] for index in torch.cat(closeness).argsort(descending=True)[:count].tolist()]
