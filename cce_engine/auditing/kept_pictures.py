"""The scored pictures at full size. Each records its own place, so that a copy or a stranger is never taken for one."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..core.errors import CCEError
from ..files.outputs import writing
from ..files.paths import PathLike
from .arms import Arm

PICTURES = "pictures"
PLACE = "CCE audit"  # the PNG's text chunk


def kept_pictures(folder: Path) -> Iterator[Path]:
    return filter(_is_kept, sorted(folder.glob(f"{PICTURES}/*/*.png")))


def replace_kept_pictures(folder: Path, arms: Mapping[str, Arm]) -> None:
    """An earlier audit's go even if this one keeps none, for they would pass for its own."""
    sources = {
        folder / PICTURES / name / f"{index:06d}-{'yes' if arm.seen[index] else 'no'}.png": source
        for name, arm in arms.items()
        for index, source in enumerate(arm.files)
    }
    for path in sources:
        if path.exists() and not _is_kept(path):
            raise CCEError(f"{path} is in the way, and no audit in this folder wrote it. Move it away.")
    remove_files(kept_pictures(folder))
    for path, source in sources.items():
        text = PngInfo()
        text.add_text(PLACE, _place(path))
        with writing(path) as draft, Image.open(source) as image:
            image.save(draft, "PNG", pnginfo=text)


def remove_files(paths: Iterable[Path]) -> None:
    """An arm's folder goes with its last picture."""
    for path in paths:
        path.unlink(missing_ok=True)
        if path.parent.parent.name == PICTURES and path.suffix == ".png":
            with suppress(OSError):
                path.parent.rmdir()
                path.parent.parent.rmdir()


def require_not_kept(folder: Path, *inputs: PathLike | None) -> None:
    given = {Path(each).expanduser().resolve() for each in inputs if each is not None}
    for path in kept_pictures(folder):
        if path.parent.resolve() in given:
            raise CCEError(f"The audit would replace {path.parent}, which is among its inputs. Choose another folder.")


def _place(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _is_kept(path: Path) -> bool:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get(PLACE) == _place(path)
    return False
