"""Judging by a user's function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..core.errors import CCEError
from ..files.pictures import to_pil
from .judge import Judge

JudgeFunction = Callable[[list[Image.Image]], Sequence[bool]]


class FunctionJudge(Judge):
    def __init__(self, function: JudgeFunction) -> None:
        self.name, self._function = getattr(function, "__name__", type(function).__name__), function

    @torch.no_grad()
    def findings(self, pictures: Tensor) -> list[list[str]]:
        returned: Any = self._function([to_pil(picture) for picture in pictures])
        if not _are_answers(returned, len(pictures)):  # any score but 0 would count as a yes
            raise CCEError(
                f"The judge {self.name} must return True or False for each of its {len(pictures)} pictures, "
                f"not {returned!r:.100}."
            )
        return [["seen"] if answer else [] for answer in returned]


def _are_answers(returned: Any, count: int) -> bool:
    try:
        answers = [answer.tolist() if hasattr(answer, "tolist") else answer for answer in returned[:]]
    except (TypeError, KeyError, IndexError):
        return False
    return len(answers) == count and all(isinstance(answer, int) and answer in (0, 1) for answer in answers)
