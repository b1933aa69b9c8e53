"""Making a folder of example pictures from the files that the browser has put in the host's temporary folder."""

import os
import shutil
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import folder_paths

from ...cce_engine.core.errors import CCEError, some_of
from ...cce_engine.files.host_folders import find, visible
from ...cce_engine.files.paths import safe_name
from ...cce_engine.files.pictures import CAPTION_SUFFIXES, list_pictures, load_picture, to_pil
from .listings import picture_folders
from .panels import FOLDER_PICTURES, THUMBNAIL_SIDE, strip


def finish_upload(staged: str, name: str, selected: str) -> dict[str, str]:
    """Captions that come alone join a copy of the `selected` folder, so no upload changes an earlier one."""
    source = find({path.name: path for path in Path(folder_paths.get_temp_directory()).glob("cce-upload-*")}, staged)
    root, files = Path(folder_paths.get_input_directory()), visible(source)
    try:
        if all(map(_is_caption, files)):
            files, name = _with_pictures(files, find(picture_folders(), selected)), Path(selected).name
        with TemporaryDirectory(prefix=".", dir=root) as hidden:
            (draft := Path(hidden, "upload")).mkdir()
            for file in files:
                shutil.copyfile(file, draft / file.name)
            try:
                pictures = list_pictures(draft)
                thumbnails = [to_pil(load_picture(path, THUMBNAIL_SIDE)) for path in pictures[:FOLDER_PICTURES]]
            except CCEError as error:
                raise CCEError(str(error).replace(f"{draft}{os.sep}", "").replace(str(draft), "the upload")) from None
            folder = draft.rename(_free_folder(root, safe_name(name or pictures[0].stem)))
    finally:
        shutil.rmtree(source)
    text = f"Uploaded to input/{folder.name}. Pictures: {len(pictures)}. Captions: {sum(map(_is_caption, files))}."
    return {"folder": folder.name, "text": text, "pictures": strip(thumbnails, FOLDER_PICTURES)}


def _is_caption(path: Path) -> bool:
    return path.suffix.lower() in CAPTION_SUFFIXES


def _with_pictures(captions: list[Path], folder: Path) -> list[Path]:
    pictures = list_pictures(folder)
    owners = {name.casefold(): path for path in pictures for name in (path.stem, path.name)}
    if strays := [path.name for path in captions if path.stem.casefold() not in owners]:
        raise CCEError(f"A caption has its picture's name, but no picture in {folder.name} fits {some_of(strays)}.")
    captioned = {owners[path.stem.casefold()] for path in captions}
    kept = [path for path in visible(folder) if _is_caption(path) and owners.get(path.stem.casefold()) not in captioned]
    return [*pictures, *kept, *captions]


def _free_folder(root: Path, name: str) -> Path:
    folders = (root / (f"{name}_{number}" if number > 1 else name) for number in count(1))
    return next(folder for folder in folders if not folder.exists())
