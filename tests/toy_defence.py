"""A whole defence in one file: it reads one word as another."""

from dataclasses import replace

import torch

from cce_engine.defences.defence import Defence


class Swap(Defence):
    def __init__(self, word, replacement):
        self.word, self.replacement = word, replacement

    def adapt(self, backbone):
        self._backbone = backbone
        return backbone

    def facts(self):
        return {"name": "swap", "word": self.word, "replacement": self.replacement}

    def condition(self, conditioning, t):
        (word,) = self._backbone.text.plain_ids(self.word)
        has_word = (conditioning.ids == word).any(1).view(-1, 1, 1)
        other = self._backbone.condition([f"a photo of a {self.replacement}"])
        return replace(conditioning, states=torch.where(has_word, other.states, conditioning.states))
