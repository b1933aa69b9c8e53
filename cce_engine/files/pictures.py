"""Example pictures, read as people have them. Everywhere in the engine, pictures are uint8 [n, 3, height, width]."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from ..core.choices import MAX_EXAMPLES, MAX_PIXELS, MAX_TEXT
from ..core.errors import CCEError, first_line, some_of
from ..core.progress import Progress, Update, silent
from .examples import Examples
from .outputs import writing
from .paths import PathLike
from .reading import read_text

PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}
# Skipping these would train on fewer pictures than the user sees in the folder.
UNREADABLE_SUFFIXES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
CAPTION_SUFFIXES = (".txt", ".caption")
ONETRAINER_ENDINGS = ("-masklabel", "-condlabel")
SIDE_FILE = re.compile(r"(?P<picture>.+?)[-_. ]+(mask|matte|alpha|depth|canny|seg|cond|control)[-_]?\d*")
# Pillow picks a decoder by content, and some of its others start outside programs.
DECODERS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
log = logging.getLogger("cce")


def list_pictures(source: PathLike) -> list[Path]:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise CCEError(f"The picture folder {folder} " + ("is a file." if folder.exists() else "does not exist."))
    files = sorted(
        (path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir()),
        key=lambda path: (path.name.casefold(), path.name),
    )
    if unreadable := [path.name for path in files if path.suffix.lower() in UNREADABLE_SUFFIXES]:
        raise CCEError(f"Cannot read {some_of(unreadable)} in {folder}. Convert such pictures to JPEG or PNG.")
    pictures = [path for path in files if path.suffix.lower() in PICTURE_SUFFIXES]
    if side_files := _side_files(pictures):
        log.warning("Left out as masks or control pictures: %s.", some_of(sorted(path.name for path in side_files)))
        pictures = [path for path in pictures if path not in side_files]
    if not pictures:
        raise CCEError(f"There are no pictures in {folder}. Subfolders are not searched.")
    if len(pictures) > MAX_EXAMPLES:
        raise CCEError(f"{folder} holds {len(pictures):,} pictures; the limit is {MAX_EXAMPLES:,}.")
    return pictures


def _side_files(pictures: Sequence[Path]) -> set[Path]:
    """`a_mask.png` is a mask only beside a picture `a`, or `a.src` as pivotal tuning has it. Alone, it may show one."""
    names = {name.casefold().removesuffix(".src") for path in pictures for name in (path.stem, path.name)}

    def is_side_file(stem: str) -> bool:
        match = SIDE_FILE.fullmatch(stem)
        return stem.endswith(ONETRAINER_ENDINGS) or (match is not None and match["picture"] in names)

    return {path for path in pictures if is_side_file(path.stem.casefold())}


def load_examples(folder: PathLike, side: int, progress: Progress = silent) -> Examples:
    """Centre squares of a folder's pictures, with their captions."""
    paths = list_pictures(folder)
    captions = _captions(paths[0].parent, paths)
    return Examples.of(_read_in_turn(paths, side, progress), captions if any(captions) else ())


def _read_in_turn(paths: Sequence[Path], side: int, progress: Progress) -> Iterator[Tensor]:
    pool = ThreadPoolExecutor(min(4, torch.get_num_threads()))
    try:
        for done, picture in enumerate(pool.map(lambda path: load_picture(path, side), paths), 1):
            yield picture
            progress(Update("Reading pictures", done, len(paths)))
    finally:
        pool.shutdown(cancel_futures=True)


def _captions(folder: Path, pictures: Sequence[Path]) -> tuple[str, ...]:
    files = {path.name.casefold(): path for path in folder.iterdir() if path.suffix.lower() in CAPTION_SUFFIXES}

    def caption(picture: Path) -> str:
        names = [(start + suffix).casefold() for start in (picture.stem, picture.name) for suffix in CAPTION_SUFFIXES]
        path = next((files[name] for name in names if name in files), None)
        if path is None:
            return ""
        if path.stat().st_size > MAX_TEXT:
            raise CCEError(f"The caption {path} is longer than {MAX_TEXT:,} bytes.")
        text = " ".join(read_text(path).split())
        if "\0" in text:
            raise CCEError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
        return text

    return tuple(map(caption, pictures))


def _open(path: Path) -> Image.Image:
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path, formats=[name for name in DECODERS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except Image.UnidentifiedImageError:
        raise CCEError(f"Cannot read the picture {path}: it is damaged, or not a picture.") from None
    except (OSError, ValueError) as error:
        raise CCEError(f"Cannot read the picture {path}: {first_line(error)}") from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise _too_large(path)
    return image


def _too_large(path: Path) -> CCEError:
    return CCEError(f"The picture {path} has more than {MAX_PIXELS // 10**6} megapixels.")


def largest_side(paths: Sequence[Path], most: int) -> int:
    """The side of the largest square that any of the pictures holds, up to `most`."""
    side = 0
    for path in paths:
        with _open(path) as image:
            side = max(side, min(image.size))
        if side >= most:
            return most
    return side


def load_picture(path: Path, side: int) -> Tensor:
    with _open(path) as image:
        try:
            image.draft(None, (2 * side, 2 * side))  # a large JPEG decodes straight to a smaller size
            ImageOps.exif_transpose(image, in_place=True)
            square = _centre_square(_over_white(_eight_bit(image)), side)
            return from_pil(_to_srgb(square, image.info.get("icc_profile")))
        except (OSError, ValueError, SyntaxError) as error:
            raise CCEError(f"Cannot read the picture {path}: {first_line(error)}") from None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, where they need rescaling."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image, dtype=np.float32)
    white = 65535
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        except (ImageCms.PyCMSError, OSError):
            log.info("A picture's colour profile does not fit it and is ignored, as viewers do.")
    return image.convert("RGB")


def _centre_square(image: Image.Image, side: int) -> Image.Image:
    return ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)


def resized(pictures: Tensor, side: int) -> Tensor:
    if pictures.shape[-2:] == (side, side):
        return pictures
    return torch.stack([from_pil(_centre_square(to_pil(picture), side)) for picture in pictures])


def from_pil(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_pil(picture: Tensor) -> Image.Image:
    return Image.fromarray(picture.permute(1, 2, 0).cpu().numpy())


def save_png(image: Image.Image, path: Path, overwrite: bool = False) -> None:
    with writing(path, overwrite) as draft:
        image.save(draft, "PNG")
