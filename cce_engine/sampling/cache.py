"""Pictures that are kept so that they need not be drawn again."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .pipeline import Pipeline

MOST_BYTES = 2**30


class PictureCache:
    """For pipelines that outlive it. The longest unused pictures go first."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, str, int], Tensor] = {}

    def pictures(
        self,
        pipeline: Pipeline,
        prompts: Sequence[str],
        seeds: Sequence[int],
        draw: Callable[[Sequence[str], Sequence[int]], Tensor],
    ) -> Tensor:
        keys = [(id(pipeline), prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        found = {key: self._kept.pop(key) for key in keys if key in self._kept}
        if missing := [key for key in keys if key not in found]:
            drawn = draw([prompt for _, prompt, _ in missing], [seed for _, _, seed in missing])
            found |= zip(missing, map(torch.clone, drawn), strict=True)
        self._kept |= found
        for key in list(self._kept)[: -max(1, MOST_BYTES // found[keys[0]].nbytes)]:
            del self._kept[key]
        return torch.stack([found[key] for key in keys])
