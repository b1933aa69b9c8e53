"""SPM (Lyu et al. 2024), as its authors' infer_spm.py has it: a LoRA that acts as far as the prompt is the concept."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.conditioning import Conditioning
from .added_layers import AddedLayers
from .defence import Encoder, Reader


class SPM(AddedLayers):
    def reader(self, encoder: Encoder) -> Reader:
        concepts, special = encoder.condition(self.adapter.concepts), encoder.condition([""]).ids[0]
        # [concepts, tokens]: where each distinct token of a concept stands first
        is_repeat = (concepts.ids[:, :, None] == concepts.ids[:, None, :]).tril(-1).any(2)
        is_counted = ~is_repeat & (concepts.ids[:, :, None] != special).all(2)

        def read(prompt: Conditioning) -> dict[str, Tensor]:
            cosines = F.normalize(prompt.states.flatten(1)) @ F.normalize(concepts.states.flatten(1)).T
            is_found = (concepts.ids[None, :, :, None] == prompt.ids[:, None, None, :]).any(3)
            overlaps = (is_found & is_counted).sum(2) / is_counted.sum(1).clamp(min=1)
            return {"spm_gate": torch.maximum(cosines, overlaps).amax(1)}

        return read

    def addition(self, weights: Mapping[str, Tensor], x: Tensor, output: Tensor) -> Tensor:
        """The authors multiply both matrices by the gate, so it acts squared. One gate serves every guidance branch."""
        gate = self.current_pass.prompt.notes["spm_gate"].view(-1, *[1] * (output.ndim - 1))
        layer = F.conv2d if weights["down.weight"].ndim == 4 else F.linear  # a transformer's kernels are all 1 by 1
        return gate.square().to(output.dtype) * layer(layer(x, weights["down.weight"]), weights["up.weight"])
