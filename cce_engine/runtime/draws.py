"""Random draws for training. They are made on the CPU, so a seed gives the same ones on any device."""

from collections.abc import Sized

import torch
from torch import Tensor


def stratified(count: int, generator: torch.Generator) -> Tensor:
    """Uniform draws from [0, 1), one from each of `count` equal parts, in random order."""
    return (torch.randperm(count, generator=generator) + torch.rand(count, generator=generator)) / count


def random_indices(choices: Sized, count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(len(choices), (count,), generator=generator)
