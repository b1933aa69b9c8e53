"""IMAGE wires, float [n, height, width, channels] in [0, 1], to and from the engine's pictures."""

import torch
from torch import Tensor

from ...cce_engine.errors import CCEError
from ...cce_engine.pictures import Examples, resized


def to_host(pictures: Tensor) -> Tensor:
    return pictures.permute(0, 2, 3, 1).contiguous().float().div_(255)


def examples_from(images: Tensor, captions: tuple[str, ...], side: int) -> Examples:
    if len(images) == 0:
        raise CCEError("The IMAGE input holds no pictures.")
    return Examples(torch.cat([resized(_picture(image)[None], side) for image in images]), captions)


def _picture(image: Tensor) -> Tensor:
    if not image.isfinite().all():
        raise CCEError("A picture on the IMAGE input holds values that are not finite.")
    if image.shape[-1] == 4:
        image = image[..., :3] * image[..., 3:] + (1 - image[..., 3:])  # over white
    return (image.expand(-1, -1, 3) * 255).round().clamp(0, 255).to("cpu", torch.uint8).permute(2, 0, 1)
