"""An erasure as replacement weights or an adapter for one base model, with the evidence that it changes something."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from torch import Tensor

from ..core.choices import WEIGHT_SETS
from ..core.errors import CCEError, require_choice, require_range
from ..core.progress import Progress, silent
from ..files.paths import PathLike
from ..files.tensors import LazyTensor, TensorFile, Weights
from .adapters import Adapter, adapter_method, adapter_of, read_adapter, with_adapter
from .changes import Change, changes_between, group_of, summarise, without_fp8_copies
from .checkpoint import Checkpoint, split_added_words
from .fingerprint import fingerprint_of
from .folders import display_name, is_pipeline, locate, read_weights
from .layouts import describe_layout, replacements
from .lora import is_lora, records_scale
from .vocabulary import load_tokenizer

# The cosine between two sets' differences from the base above which one set has followed the other.
FOLLOWS = 0.2
MAX_STRENGTH = 10


class ErasureFacts(TypedDict):
    summary: str
    changed: int
    strength: float
    is_from_other_base: bool
    is_from_this_base: bool  # neither is true if it does not say


@dataclass(frozen=True)
class Erasure:
    name: str
    layout: str
    weights: Weights  # those that replace the base's
    changes: list[Change]
    notes: list[str] = field(default_factory=list)
    added_words: dict[str, Tensor] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
    tally: dict[str, tuple[int, int]] = field(default_factory=dict)  # for each kind of layer: tensors changed, of all
    is_from_other_base: bool = False  # its header has another model's fingerprint
    strength: float = 1.0
    adapter: Adapter | None = None  # in place of any weights

    @property
    def changed(self) -> int:
        return len(self.adapter.layers if self.adapter else self.changes)

    def effect(self) -> str:
        return " ".join([f"{self.adapter.summary() if self.adapter else summarise(self.changes)}.", *self.notes])

    def summary(self) -> str:
        strength = "" if self.strength == 1 else f" at strength {self.strength:g}"
        return f"{self.name} ({self.layout}){strength}: {self.effect()}"

    def facts(self) -> ErasureFacts:
        return ErasureFacts(
            summary=self.summary(),
            changed=self.changed,
            strength=self.strength,
            is_from_other_base=self.is_from_other_base,
            is_from_this_base=bool(self.record.get("model_fingerprint")) and not self.is_from_other_base,
        )

    def scaled(self, base: Checkpoint, strength: float) -> "Erasure":
        """W + strength (W' - W), worked out as each tensor is read. For an adapter, it scales what that adds."""
        require_strength(strength)
        if strength == 1:
            return self
        weights = {name: _between(base.weights[name], new, strength) for name, new in self.weights.items()}
        size = abs(strength)
        changes = [Change(change.name, change.relative * size, change.largest * size) for change in self.changes]
        adapter = self.adapter.scaled(strength) if self.adapter else None
        return replace(self, weights=weights, changes=changes, strength=self.strength * strength, adapter=adapter)

    def require_effect(self, base: Checkpoint) -> None:
        if not self.adapter and all(change.group == "VAE" for change in self.changes):
            message = (
                f"{self.name} changes no tensor of {base.name}'s UNet or text encoder beyond rounding. "
                "It is not an erasure of this model, or the model is already the erased one."
            )
            raise CCEError(" ".join([message, *self.notes]))

    def applied_to(self, base: Checkpoint) -> Checkpoint:
        self.require_effect(base)
        changed = {name.partition(".")[0] for name in self.weights}
        return replace(
            with_adapter(base, self.adapter or adapter_of(base)),
            name=f"{base.name} + {self.name}",
            weights=base.weights | self.weights,
            added_words=base.added_words | self.added_words,
            other_weights={},
            live={network: module for network, module in base.live.items() if network not in changed},
        )


def require_strength(strength: float) -> None:
    require_range("The strength", strength, -MAX_STRENGTH, MAX_STRENGTH)
    if strength == 0:
        raise CCEError("The strength must not be 0, which would leave the model unerased.")


def _between(old: LazyTensor, new: LazyTensor, strength: float) -> LazyTensor:
    return LazyTensor(old.shape, lambda: old.read().float().lerp(new.read().float(), strength))


def read_erasure(source: PathLike, base: Checkpoint, weights: str = "auto", progress: Progress = silent) -> Erasure:
    """Any published layout. `weights` picks the EMA or the plain set where a file has both."""
    path = locate(source)
    file = replace(read_weights(path), name=display_name(source))
    if not (is_pipeline(path) and (path / "tokenizer").is_dir()):
        return erasure_in(file, base, weights, progress)
    tensors, added_words = split_added_words(file.tensors, load_tokenizer(path / "tokenizer"))
    erasure = erasure_in(replace(file, tensors=tensors), base, weights, progress)
    notes = [f"It adds the tokens {', '.join(added_words)}."] if added_words else []
    return replace(erasure, added_words=added_words, notes=[*notes, *erasure.notes])


def erasure_in(file: TensorFile, base: Checkpoint, weights: str, progress: Progress) -> Erasure:
    require_choice("set of weights", weights, WEIGHT_SETS)
    if adapter_method(file):
        return Erasure(file.name, describe_layout(file), {}, [], adapter=read_adapter(file, base))
    notes = []
    found, ema = replacements(file, base)
    if ema:
        found, changes, note = _choose_set(file.name, base, found, ema, weights, progress)
        notes.append(note)
    else:
        changes = changes_between(base.weights, found, progress)
        if base.other_weights and not _edited(base, found, changes):  # a copy of the base's other set is no edit
            changes = [change for change in changes if not change.name.startswith("unet.")]
    kept = {change.name: found[change.name] for change in changes}
    if is_lora(file.tensors):  # it holds differences, so none of it is rounding
        kept = found
        if not records_scale(file):
            notes.append("It records no alpha, so its scale is 1, as in diffusers.")
    else:
        edited = without_fp8_copies(base.weights, kept)
        changes = [change for change in changes if change.name in edited]
        if rounded := len(kept) - len(edited):  # too coarse to pass over, so they still replace the base's
            notes.append(f"Tensors that differ only by rounding to fp8 ({rounded}) are taken as stored.")
    record = file.record()
    made_from = record.get("model_fingerprint")
    is_from_other_base = bool(made_from) and made_from != fingerprint_of(base)
    if is_from_other_base:
        notes.append(f"It was made from another model than this one (fingerprint {made_from}).")
    tally = _tally(base, changes)
    return Erasure(file.name, describe_layout(file), kept, changes, notes, {}, record, tally, is_from_other_base)


def _tally(base: Checkpoint, changes: list[Change]) -> dict[str, tuple[int, int]]:
    changed = Counter(change.group for change in changes)
    totals = Counter(map(group_of, base.weights))
    return {group: (changed[group], totals[group]) for group in sorted(totals, key=lambda group: -changed[group])}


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
            outside_unet = [change for change in changes["plain"] if change.name not in ema]
            return plain, outside_unet, "Neither its EMA nor its plain UNet was edited."
        choice, reason = _by_evidence(source, base, sets, edited)
    label = "EMA" if choice == "ema" else "plain"
    return sets[choice], changes[choice], f"It has EMA and plain weights; using the {label} ones, {reason}."


def _edited(base: Checkpoint, found: Weights, changes: list[Change]) -> list[str]:
    """The UNet tensors that equal neither of the base's own sets."""
    differing = {change.name: found[change.name] for change in changes if change.name.startswith("unet.")}
    differing = without_fp8_copies(base.weights, differing)
    if base.other_weights:
        other = base.weights | base.other_weights
        differing = {change.name: found[change.name] for change in changes_between(other, differing)}
        differing = without_fp8_copies(other, differing)
    return list(differing)


def _by_evidence(
    source: str, base: Checkpoint, sets: dict[str, Weights], edited: dict[str, list[str]]
) -> tuple[str, str]:
    """A set that was never the base differs from it everywhere, so the narrower difference is the edit."""
    counts = {name: len(names) for name, names in edited.items() if names}
    if len(counts) == 1:
        return next(iter(counts)), "the only ones that were edited"
    if counts["plain"] < counts["ema"] and not _ema_follows(base, sets, edited["plain"]):
        return "plain", f"which differ from the base in {counts['plain']} tensors, against {counts['ema']}"
    if counts["ema"] < counts["plain"] or _ema_follows(base, sets, edited["plain"]):
        return "ema", "because both were edited, and a fine-tune that keeps an EMA is sampled from it"
    raise CCEError(
        f"{source} has EMA and plain weights, and both differ from {base.name} in unrelated ways, so there is no "
        "telling which was edited. Set --weights to ema or plain."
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
