"""IMAGE wires, float [n, height, width, channels] in [0, 1], to and from the engine's pictures."""

import psutil
import torch
from torch import Tensor

from ...cce_engine.core.errors import CCEError
from ...cce_engine.files.examples import Examples
from ...cce_engine.files.pictures import resized
from ..sockets import plain


def to_host(pictures: Tensor) -> Tensor:
    return pictures.permute(0, 2, 3, 1).contiguous().float().div_(255)


def require_room(count: int, side: int) -> None:
    needed, free = count * side * side * 3 * 4, psutil.virtual_memory().available
    if needed > free / 2:
        raise CCEError(
            f"An IMAGE wire holds all its pictures at once, and these {count:,} would take "
            f"{needed / 1e9:.0f} GB of the {free / 1e9:.0f} GB that are free. "
            "Use fewer, a smaller size, or the cce command."
        )


def examples_to_host(examples: Examples) -> Tensor:
    images = torch.empty(len(examples), *to_host(next(examples.batches(1))).shape[1:])
    for image, picture in zip(images, examples.batches(1), strict=True):
        image.copy_(to_host(picture)[0])
    return images


def examples_from(images: Tensor, captions: tuple[str, ...], side: int) -> Examples:
    if len(images) == 0:
        raise CCEError("The IMAGE input holds no pictures.")
    return Examples.of((resized(_picture(image)[None], side)[0] for image in images), tuple(map(plain, captions)))


def _picture(image: Tensor) -> Tensor:
    if not image.isfinite().all():
        raise CCEError("A picture on the IMAGE input holds values that are not finite.")
    if image.shape[-1] == 4:
        image = image[..., :3] * image[..., 3:] + (1 - image[..., 3:])  # over white
    return (image.expand(-1, -1, 3) * 255).round().clamp(0, 255).to("cpu", torch.uint8).permute(2, 0, 1)
