"""Putting defences on a backbone, which stays as it is."""

import copy
from dataclasses import replace

import torch

from ..backbones.backbone import Backbone
from ..backbones.live import require_faithful
from ..backbones.soundness import TEMPLATE, WORD
from ..core.errors import CCEError
from ..weights import adapters
from ..weights.families import Family
from .added_layers import AddedLayers
from .defence import Defence
from .receler import Receler
from .spm import SPM

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by their bytes


def defence_for(adapter: adapters.Adapter) -> AddedLayers:
    return SPM(adapter) if adapter.method == adapters.SPM else Receler(adapter)


def require_fit(defence: Defence | None, family: Family) -> None:
    if defence and defence.changes_guidance and family.is_distilled:
        raise CCEError(
            f"The defence {defence.name} acts through classifier-free guidance, which {family.name} "
            "does not use: its guidance is distilled into one pass, with no negative prompt."
        )


def adapted_by(defence: Defence, backbone: Backbone) -> Backbone:
    """A user's defence gets its own copy of every module, so that its hooks neither pile up nor reach the base."""
    if defence.is_built_in or not defence.overrides("adapt"):
        return defence.adapt(backbone)
    weights = [*backbone.weights, *backbone.vae.parameters()]
    shared, before = {id(weight): weight for weight in weights}, _checksums(weights)
    *networks, vae = copy.deepcopy([*backbone.text.networks, backbone.vae], shared)
    own = replace(backbone.with_own_modules(), vae=vae, text=replace(backbone.text, networks=networks))
    require_faithful(own, backbone, TEMPLATE.format(WORD))
    adapted = defence.adapt(own) or own
    if _checksums(weights) != before:
        raise CCEError(
            f"The defence {defence.name} changed weights in place, which the base model shares. Give the layer a new "
            "one instead: layer.weight = torch.nn.Parameter(values, requires_grad=False)."
        )
    return adapted


def _checksums(weights: list[torch.Tensor]) -> list[int]:
    """Of the bits, which add up alike on any device."""
    return [int(weight.detach().view(INTEGERS[weight.element_size()]).sum()) for weight in weights]
