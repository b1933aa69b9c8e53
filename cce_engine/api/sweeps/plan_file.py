"""A sweep's TOML plan, checked whole before any model loads, and laid out as cells."""

import math
import re
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...auditing.plan import Plan
from ...core.choices import DTYPES, ERASURE_METHODS, GUARDS, MAX_RESOLUTION, MAX_ROUNDS, MAX_SEED, WEIGHT_SETS
from ...core.concepts import Concept
from ...core.errors import CCEError, require_choice, require_range, suggestion
from ...erasers.methods import Eraser
from ...files.paths import PathLike, safe_name
from ...files.pictures import list_pictures
from ...files.prompt_lists import PromptList, read_prompt_list
from ...files.reading import read_text
from ...lab import bundled
from ...weights.erasures import require_strength
from ...weights.folders import is_hub_id
from ..judge_names import require_judge
from ..probes import choose_probes
from ..sources import resolve
from .cells import Arguments, Cell

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PLANS = Path(__file__).parent / "plans"
FORMAT_VERSION = 1
MAX_BYTES = 1_000_000
MAX_CELLS = 10_000
CONTROL = "control"
HARDEN = "harden"

Published = float | list[float]  # percentages: the base's, or a method's [erased, inverted]
Keys = dict[str, type]
AUDIT_KEYS: Keys = {"kind": str, "images": str, "negatives": str, "prompts": str, "judge": str, "judge_weights": str}
AUDIT_KEYS |= {"clip": str, "count": int, "budget": float, "guidance": float, "floor": float, "retain": list}
AUDIT_KEYS |= {"protocol": str, "probes": list, "quality": bool}
RUN_KEYS: Keys = {"seed": int, "sampling_steps": int, "resolution": int, "dtype": str, "weights": str}
TUNING_KEYS: Keys = {
    "steps": int,
    "learning_rate": float,
    "batch_size": int,
    "pictures": int,
    "replacement": str,
    "preserve": list,
}
PLAN_KEYS: Keys = {
    "format_version": int,
    "title": str,
    "note": str,
    "model": str,
    "methods": list,
    "concepts": list,
    "controls": list,
    "seeds": list,
}
CONCEPT_KEYS: Keys = {"name": str, "published": dict, "aliases": list, **AUDIT_KEYS}
HARDEN_KEYS: Keys = {"after": str, "rounds": int}
METHOD_KEYS: Keys = {"name": str, "method": str, "file": str, "strength": float, **TUNING_KEYS, **HARDEN_KEYS}
FOR_HARDENING = ("model", "concept", "kind", "judge", "retain", "budget", "seed", "resolution", "dtype", "weights")
CHOICES = {"dtype": DTYPES, "weights": WEIGHT_SETS}
TYPE_NAMES = {str: "text in quotes", int: "a whole number", float: "a number", list: "a list", dict: "a table"}
TYPE_NAMES[bool] = "true or false"
TRIAL: dict[str, Any] = {"count": 20, "budget": 0.001, "sampling_steps": 1, "resolution": 64}


@dataclass(frozen=True)
class SweepPlan:
    title: str
    note: str
    model: str
    cells: list[Cell]
    published: dict[str, dict[str, Published]]  # by concept, then by method or "base"
    is_trial: bool
    seeds: list[int]


def read_plan(source: PathLike, model: PathLike | None = None, trial: bool = False) -> SweepPlan:
    shipped = {path.stem: path for path in PLANS.glob("*.toml")}
    path = shipped[source] if isinstance(source, str) and source in shipped else Path(source).expanduser()
    try:
        return _Reader(path.parent.absolute(), trial).plan(_parsed(path), path.stem, model)
    except CCEError as error:
        raise CCEError(f"In the plan {path.name}: {error}") from None


def _parsed(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise CCEError("The file is larger than 1 MB.")
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hints = {"\\": "Write paths with / or in 'single quotes'.", "\u201c": 'Use straight quotes (").'}
        advice = "".join(f" {hint}" for sign, hint in hints.items() if sign in text)
        raise CCEError(f"It is not valid TOML: {error}.{advice}") from None


def _checked(table: Any, keys: Keys, where: str) -> dict[str, Any]:
    """Keys in any letter case, with - or _; a bare text stands for a table with only that name."""
    checked: dict[str, Any] = {}
    for typed, value in (table if isinstance(table, dict) else {"name": table}).items():
        key = re.sub(r"[ -]", "_", typed.strip().lower())
        if key not in keys:
            raise CCEError(f"Unknown key {typed!r} {where}.{suggestion(key, keys)}")
        if key in checked:
            raise CCEError(f"The key {key!r} stands twice {where}.")
        fitting = (int, float) if keys[key] is float else (keys[key],)
        if type(value) not in fitting or (type(value) is float and not math.isfinite(value)):
            raise CCEError(f"The key {key!r} {where} must be {TYPE_NAMES[keys[key]]}, not {value!r}.")
        if key in ("preserve", "retain", "probes", "aliases") and not all(isinstance(text, str) for text in value):
            raise CCEError(f"The key {key!r} {where} must list texts.")
        checked[key] = value.strip().lower() if key in ("kind", "method", "after", "protocol", *CHOICES) else value
    if "name" in keys and not checked.get("name", "").strip():
        raise CCEError(f"The key 'name' is missing {where}.")
    return checked


def _only(table: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}


@dataclass(frozen=True)
class _Reader:
    folder: Path  # what the plan's paths are relative to
    is_trial: bool

    def plan(self, content: dict[str, Any], stem: str, other_model: PathLike | None) -> SweepPlan:
        top = _checked(content, PLAN_KEYS | AUDIT_KEYS | RUN_KEYS, "at the top")
        if top.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise CCEError(f"Its format_version, {top['format_version']}, needs a newer release of CCE.")
        if missing := [key for key in ("model", "methods", "concepts") if not top.get(key)]:
            raise CCEError(
                f"The key {missing[0]!r} is missing or empty. Keys for the whole plan go above the first [[table]]."
            )
        seeds = _seeds(top)
        if len(top["methods"]) * len(top["concepts"]) * len(seeds) > MAX_CELLS:
            raise CCEError(f"It has more than {MAX_CELLS:,} cells.")
        model = self._source(str(other_model), Path.cwd()) if other_model else self._source(top["model"], self.folder)
        common = _only(top, (AUDIT_KEYS | RUN_KEYS).keys() - {"seed"}) | {"model": model}
        methods = self._entries(top["methods"], METHOD_KEYS, "methods", reserved=(CONTROL, "base"))
        concepts = self._entries(top["concepts"], CONCEPT_KEYS, "concepts")
        controls = self._entries(top.get("controls", []), CONCEPT_KEYS, "controls")
        if self.is_trial:
            concepts, seeds, controls = concepts[:1], seeds[:1], []
        audits = [self._audit(common, concept) for concept in concepts]
        control_audits, cells = [self._audit(common, control) for control in controls], []
        for seed in seeds:
            seeded = {"seed": seed} if seed else {}  # so that naming the default changes no cell
            once = [self._cell(audit | seeded, method) for audit in audits for method in methods]
            once += [Cell(CONTROL, audit | seeded) for audit in control_audits]
            cells += [replace(cell, is_repeat=seed != seeds[0]) for cell in once]
        published = {
            audit["concept"]: _published(concept, methods) for audit, concept in zip(audits, concepts, strict=True)
        }
        return SweepPlan(top.get("title", stem), top.get("note", ""), model, cells, published, self.is_trial, seeds)

    def _entries(self, entries: list[Any], keys: Keys, key: str, reserved: tuple[str, ...] = ()) -> list[Arguments]:
        checked = [_checked(entry, keys, f"in entry {number} of {key}") for number, entry in enumerate(entries, 1)]
        names = Counter(safe_name(entry["name"]).casefold() for entry in checked) + Counter(reserved)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise CCEError(f"Under {key}, the name {repeated[0]!r} is taken twice. Give each entry its own.")
        return checked

    def _source(self, text: str, folder: Path) -> str:
        """A path made absolute; bundled names and Hub ids stay as they are."""
        path = folder / Path(text.replace("\\", "/")).expanduser()
        if bundled(text) or (is_hub_id(text) and not (folder / text.split("/")[0]).exists()):
            return text
        if not path.exists():
            raise CCEError(f"{text!r} does not exist in {folder}.")
        return str(path)

    def _audit(self, common: Arguments, entry: Arguments) -> Arguments:
        audit = common | _only(entry, AUDIT_KEYS | {"aliases": list}) | (TRIAL if self.is_trial else {})
        concept = Concept(entry["name"], audit.get("kind", "object"))
        for key in ("images", "negatives", "prompts", "judge_weights", "judge", "clip"):
            if key in audit and (key not in ("judge", "clip") or (self.folder / audit[key]).is_dir()):
                audit[key] = self._source(audit[key], self.folder)
        for key in {"images", "negatives"} & audit.keys():
            list_pictures(resolve(audit[key]))
        for key in CHOICES.keys() & audit.keys():
            require_choice(key, audit[key], CHOICES[key])
        require_range("The resolution", audit.get("resolution", MAX_RESOLUTION), 16, MAX_RESOLUTION)
        listed = read_prompt_list(Path(audit["prompts"])) if "prompts" in audit else None
        _require_valid(audit, concept, listed)
        return audit | {"concept": concept.name, "kind": concept.kind}

    def _cell(self, audit: Arguments, entry: Arguments) -> Cell:
        name = entry["name"].strip()
        method = entry.get("method", name.lower())
        if method == HARDEN and ("method" in entry or "file" not in entry):
            return self._hardened(audit, entry)
        if misplaced := _only(entry, HARDEN_KEYS):
            raise CCEError(f"The key {next(iter(misplaced))!r} has no effect on {name!r}, which is not {HARDEN}.")
        tuning = _only(entry, TUNING_KEYS)
        audit = audit | _only(entry, {"strength": float})
        require_strength(audit.get("strength", 1))
        if "file" in entry and "method" in entry:
            raise CCEError(f"The key 'method' has no effect on {name!r}, which is a file.")
        if "strength" in entry and method in GUARDS and "file" not in entry:
            raise CCEError(f"The key 'strength' has no effect on {name!r}, which is a guard.")
        if tuning and ("file" in entry or method in GUARDS):
            raise CCEError(f"The key {next(iter(tuning))!r} has no effect on {name!r}, which is a file or a guard.")
        if "file" in entry:
            file = entry["file"].replace("{seed}", str(audit.get("seed", 0))).replace("{concept}", audit["concept"])
            erased = self._source(file, self.folder)
            return Cell(name, audit | {"erased": erased})
        if method in GUARDS:
            return Cell(name, audit | {"guard": method})
        require_choice("method", method, ("esd", *ERASURE_METHODS, HARDEN, *GUARDS))
        if method == "esd":  # as in the paper's Appendix A.1
            method = "esd-x" if audit["kind"] == "style" else "esd-u"
        eraser = Eraser(method, **tuning)
        if self.is_trial:
            tuning |= eraser.smallest()
        shared = _only(audit, RUN_KEYS | {"model": str, "concept": str, "kind": str})
        return Cell(name, audit, shared | tuning | {"method": method})

    def _hardened(self, audit: Arguments, entry: Arguments) -> Cell:
        """It starts from the eraser under `after`, from a file, or from the model itself.

        It draws its own examples, so that it has seen none of the audit's.
        """
        name = entry["name"].strip()
        harden = _only(audit, FOR_HARDENING) | _only(entry, ["rounds"])
        require_range("The number of rounds", harden.get("rounds", 1), 1, MAX_ROUNDS)
        if self.is_trial:  # at the model's own size, or the judge would not see what is to be erased
            harden |= {"rounds": 1, "resolution": None}
        if audit.get("judge") == "face" or (audit["kind"], audit.get("judge", "auto")) == ("identity", "auto"):
            raise CCEError(f"{name!r} cannot harden with the face judge. Give a hardened erasure as a 'file'.")
        start = _only(entry, ["name", "file", *TUNING_KEYS])
        if "after" in entry:
            require_choice("eraser", entry["after"], ("esd", *ERASURE_METHODS))
            if "file" in entry:
                raise CCEError(f"{name!r} can start from 'after' or from 'file', but not from both.")
            start["method"] = entry["after"]
        elif "file" not in entry and (tuning := _only(entry, TUNING_KEYS)):
            raise CCEError(f"The key {next(iter(tuning))!r} has no effect on {name!r}, which has no eraser 'after'.")
        first = self._cell(audit, start) if len(start) > 1 else Cell(name, audit)
        require_strength(entry.get("strength", 1))
        return Cell(name, audit | _only(entry, ["strength"]), first.erase, harden | _only(first.audit, ["erased"]))


def _seeds(top: Arguments) -> list[int]:
    if "seed" in top and "seeds" in top:
        raise CCEError("Give the key 'seed' or 'seeds', but not both.")
    seeds = top.get("seeds", [top.get("seed", 0)])
    if not seeds or any(type(seed) is not int for seed in seeds) or len(set(seeds)) < len(seeds):
        raise CCEError("The key 'seeds' must list whole numbers, at least one and none twice.")
    for seed in seeds:
        require_range("The seed", seed, 0, MAX_SEED)
    return seeds


def _require_valid(audit: Arguments, concept: Concept, prompts: PromptList | None) -> None:
    """The audit's own settings check their values when they are made."""
    require_judge(audit.get("judge", "auto"))
    checked = ("protocol", "count", "budget", "floor", "retain", "aliases", "sampling_steps", "guidance")
    probes = choose_probes(audit.get("probes", ()))
    Plan(concept, prompts=prompts, probes=probes, **{key: audit[key] for key in checked if key in audit})


def _is_percentage(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 100


def _published(concept: Arguments, methods: list[Arguments]) -> dict[str, Published]:
    names = {method["name"].strip().lower(): method["name"].strip() for method in methods} | {"base": "base"}
    figures = {}
    for key, value in concept.get("published", {}).items():
        if key.lower() not in names:
            raise CCEError(
                f"Unknown key {key!r} in the published figures of {concept['name']!r}.{suggestion(key, names)}"
            )
        is_pair = isinstance(value, list) and len(value) == 2 and all(map(_is_percentage, value))
        if not (_is_percentage(value) if key.lower() == "base" else is_pair):
            raise CCEError(
                f"The published figure {key!r} must be a percentage for base, and [erased, inverted] for a method."
            )
        figures[names[key.lower()]] = value
    return figures
