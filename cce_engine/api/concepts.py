"""Several concepts in one call, and what each of them is given."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core.choices import MAX_CONCEPTS
from ..core.concepts import Concept
from ..core.errors import CCEError, require_range, some_of
from ..files.paths import PathLike
from ..judges.classifier import plain_label
from ..judges.function import JudgeFunction
from .sources import resolve

AnyJudge = PathLike | JudgeFunction
log = logging.getLogger("cce")


def concepts_in(given: str | Sequence[str], kind: str) -> list[Concept]:
    """Each once, whatever its letter case."""
    texts = [given] if isinstance(given, str) else given
    require_range("The number of concepts", len(texts), 1, MAX_CONCEPTS)
    concepts: dict[str, Concept] = {}
    for concept in (Concept.named(text, kind) for text in texts):
        if concepts.setdefault(concept.name.casefold(), concept).kind != concept.kind:
            raise CCEError(f"{concept.name!r} is given as two kinds of concept. Keep one.")
    return list(concepts.values())


def own_folders(images: PathLike | None, concepts: Sequence[Concept]) -> list[Path | None]:
    """Each concept's subfolder, if it has one."""
    if images is None:
        return [None] * len(concepts)
    root = Path(resolve(images)).expanduser()
    folders = [path for path in root.glob("*") if path.is_dir()]
    found: list[Path | None] = []
    for concept in concepts:
        own = [path for path in folders if plain_label(path.name) == plain_label(concept.name)]
        if len(own) > 1:
            raise CCEError(f"{root} has several folders for {concept.name!r}: {some_of(path.name for path in own)}.")
        found.append(own[0] if own else None)
    if not any(found):
        raise CCEError(f"For several concepts, {root} needs a folder named after each one that it has pictures of.")
    if lacking := [concept.name for concept, folder in zip(concepts, found, strict=True) if not folder]:
        log.warning("%s has no folder for %s, so the model draws those examples.", root, some_of(lacking))
    return found


def own_judges(judge: AnyJudge | Mapping[str, AnyJudge], concepts: Sequence[Concept]) -> list[AnyJudge]:
    if not isinstance(judge, Mapping):
        if callable(judge) and len(concepts) > 1:
            raise CCEError("A function judges one concept. For several, give a dict from their names to their judges.")
        return [judge] * len(concepts)
    by_name = {Concept.named(text, "object").name.casefold(): own for text, own in judge.items()}
    if unknown := by_name.keys() - {concept.name.casefold() for concept in concepts}:
        raise CCEError(f"There is a judge for {some_of(sorted(unknown))}, which is not among the concepts.")
    return [by_name.get(concept.name.casefold(), "auto") for concept in concepts]
