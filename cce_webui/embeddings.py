"""Giving an embedding to the host, and saying what the host's pictures with it show. This imports no host."""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from cce_engine.core.errors import CCEError
from cce_engine.files.embeddings import load_embedding
from cce_engine.files.host_folders import free_names
from cce_engine.files.outputs import writing
from cce_engine.files.tensors import read_tensor_file

HOST_WIDTHS = (768, 1024, 2048)  # of the words of SD 1.x, 2.x and SDXL. A host skips any other file in silence.


def offer(file: Path, folder: Path, wanted: str) -> str | None:
    """Copies the embedding into the host's `folder`. Returns its trigger word, or None if no host could use it."""
    if load_embedding(file).vectors.shape[1] not in HOST_WIDTHS:
        return None
    word = next(free_names([folder], wanted))
    with writing(folder / f"{word}.safetensors") as draft:
        shutil.copyfile(file, draft)
    return word


def cautions(prompts: Iterable[str], folder: Path, checkpoint: str) -> Iterator[str]:
    """One for each embedding in the prompts that CCE learned against an erasure or a guard."""
    words = set(re.findall(r"[\w-]+", " ".join(prompts).casefold()))
    for file in folder.rglob("*.safetensors"):
        if file.stem.casefold() not in words:
            continue
        try:
            model = read_tensor_file(file).record().get("model", {})
        except CCEError:  # the host reports a damaged embedding itself
            continue
        if " + " in model.get("name", ""):
            yield (
                f"CCE: {file.stem} was learned on the erased model {model['name']}. These pictures come from "
                f"{checkpoint}, and show no recovery unless the erasure is merged into it. The CCE tab can do that "
                "for any but SPM and Receler."
            )
        if guard := model.get("guard"):
            yield f"CCE: {file.stem} shows a recovery only under the guard that it was learned with, {guard['name']}."
