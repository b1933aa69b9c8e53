"""An erasure as replacement weights for one base model, with the evidence that it changes something."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..core.choices import WEIGHT_SETS
from ..core.errors import CCEError, require_choice
from ..core.progress import Progress, silent
from ..files.paths import PathLike
from ..files.tensors import Weights
from .changes import Change, changes_between, group_of, summarise
from .checkpoint import Checkpoint, split_added_words
from .fingerprint import fingerprint_of
from .folders import display_name, is_pipeline, locate, read_weights
from .layouts import describe_layout, replacements
from .vocabulary import load_tokenizer

# The cosine between two sets' differences from the base above which one set has followed the other.
FOLLOWS = 0.2


@dataclass(frozen=True)
class Erasure:
    name: str
    layout: str
    weights: Weights  # only those that differ from the base's
    changes: list[Change]
    notes: list[str] = field(default_factory=list)
    added_words: dict[str, Tensor] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
    tally: dict[str, tuple[int, int]] = field(default_factory=dict)  # for each kind of layer: tensors changed, of all

    def summary(self) -> str:
        return " ".join([f"{self.name} ({self.layout}): {summarise(self.changes)}.", *self.notes])

    def require_effect(self, base: Checkpoint) -> None:
        if all(change.group == "VAE" for change in self.changes):
            raise CCEError(
                " ".join(
                    [
                        f"{self.name} changes no tensor of {base.name}'s UNet or text encoder beyond rounding.",
                        "It is not an erasure of this model, or the model is already the erased one.",
                        *self.notes,
                    ]
                )
            )

    def applied_to(self, base: Checkpoint) -> Checkpoint:
        self.require_effect(base)
        return replace(
            base,
            name=f"{base.name} + {self.name}",
            weights=base.weights | self.weights,
            added_words=base.added_words | self.added_words,
            other_weights={},
        )


def read_erasure(source: PathLike, base: Checkpoint, weights: str = "auto", progress: Progress = silent) -> Erasure:
    """Any published layout. `weights` picks the EMA or the plain set where a file has both."""
    require_choice("set of weights", weights, WEIGHT_SETS)
    path = locate(source)
    file, notes = replace(read_weights(path), name=display_name(source)), []
    added_words: dict[str, Tensor] = {}
    if is_pipeline(path) and (path / "tokenizer").is_dir():
        tensors, added_words = split_added_words(file.tensors, load_tokenizer(path / "tokenizer"))
        file = replace(file, tensors=tensors)
    if added_words:
        notes.append(f"It adds the tokens {', '.join(added_words)}.")
    found, ema = replacements(file, base)
    if ema:
        found, changes, note = _choose_set(file.name, base, found, ema, weights, progress)
        notes.append(note)
    else:
        changes = changes_between(base.weights, found, progress)
        if base.other_weights and not _edited(base, found, changes):  # a copy of the base's other set is no edit
            changes = [change for change in changes if not change.name.startswith("unet.")]
    made_from = file.record().get("model_fingerprint")
    if made_from and made_from != fingerprint_of(base):
        notes.append(f"It was made from another model than this one (fingerprint {made_from}).")
    changed = {change.name: found[change.name] for change in changes}
    counts, totals = (Counter(map(group_of, names)) for names in (changed, base.weights))
    tally = {
        group: (counts[group], total) for group, total in sorted(totals.items(), key=lambda pair: -counts[pair[0]])
    }
    return Erasure(file.name, describe_layout(file), changed, changes, notes, added_words, file.record(), tally)


def _choose_set(
    source: str, base: Checkpoint, plain: Weights, ema: Weights, choice: str, progress: Progress
) -> tuple[Weights, list[Change], str]:
    sets = {"plain": plain, "ema": plain | ema}
    changes = {
        name: changes_between(base.weights, found, progress) for name, found in sets.items() if choice in ("auto", name)
    }
    reason = "as asked"
    if choice == "auto":
        edited = {name: _edited(base, sets[name], changes[name]) for name in sets}
        if not any(edited.values()):
            return (
                plain,
                [c for c in changes["plain"] if c.name not in ema],
                "Neither its EMA nor its plain UNet was edited.",
            )
        choice, reason = _by_evidence(source, base, sets, edited)
    label = "EMA" if choice == "ema" else "plain"
    return sets[choice], changes[choice], f"It has EMA and plain weights; using the {label} ones, {reason}."


def _edited(base: Checkpoint, found: Weights, changes: list[Change]) -> list[str]:
    """The UNet tensors that equal neither of the base's own sets."""
    differing = {change.name: found[change.name] for change in changes if change.name.startswith("unet.")}
    if base.other_weights:
        return [change.name for change in changes_between(base.weights | base.other_weights, differing)]
    return list(differing)


def _by_evidence(
    source: str, base: Checkpoint, sets: dict[str, Weights], edited: dict[str, list[str]]
) -> tuple[str, str]:
    """A set that was never the base differs from it everywhere, so the narrower difference is the edit."""
    counts = {name: len(names) for name, names in edited.items() if names}
    if len(counts) == 1:
        return next(iter(counts)), "the only ones that were edited"
    if counts["plain"] < counts["ema"] and not _ema_follows(base, sets, edited["plain"]):
        return (
            "plain",
            f"which differ from the base in {counts['plain']} tensors where the others do in {counts['ema']}",
        )
    if counts["ema"] < counts["plain"] or _ema_follows(base, sets, edited["plain"]):
        return "ema", "because both were edited, and a fine-tune that keeps an EMA is sampled from it"
    raise CCEError(
        f"{source} has EMA and plain weights, and both differ from {base.name} in unrelated ways, so there is no "
        "telling which was edited. Choose with --weights ema or --weights plain."
    )


def _ema_follows(base: Checkpoint, sets: dict[str, Weights], names: list[str]) -> bool:
    product = plain_size = ema_size = 0.0
    for name in names:
        start = base.weights[name].read().float().flatten()
        plain, ema = (sets[which][name].read().float().flatten() - start for which in ("plain", "ema"))
        product += plain.dot(ema).item()
        plain_size += plain.dot(plain).item()
        ema_size += ema.dot(ema).item()
    return product > FOLLOWS * (plain_size * ema_size) ** 0.5
