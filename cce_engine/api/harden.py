"""`cce harden`: erase what a search finds until a fresh one fails, and let an independent audit judge the result."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Unpack

from ..auditing.arms import Arm
from ..auditing.evaluator import Evaluator
from ..auditing.forecast import Forecast
from ..auditing.hardening.report import Hardened, require_free
from ..auditing.hardening.rounds import Round, Rounds
from ..auditing.journal import Journal, open_journal
from ..auditing.plan import Plan
from ..auditing.report import Report
from ..auditing.setup import Setup
from ..backbones.loader import Loader
from ..core.choices import MAX_ROUNDS, USUAL_ROUNDS
from ..core.concepts import Concept
from ..core.errors import CCEError, require_range
from ..core.progress import Progress, Update
from ..core.seeds import seeds_for
from ..erasers.methods import Patch, erasure_record, require_plain_words
from ..files.paths import PathLike
from ..runtime.devices import pick_device, release_memory
from ..weights.adapters import require_weights_only
from ..weights.changes import changes_between
from ..weights.checkpoint import Checkpoint
from ..weights.erasures import Erasure, ErasureFacts
from ..weights.families import require_unet
from .audit import run_audit
from .domains import domain_of, usual_settings
from .judge_names import require_judge
from .judges import MIN_EXAMPLES, Judging, prepare_judging, similarity_judge
from .options import RunOptions, TargetRun, safetensors_output
from .sources import require_files

FolderFor = Callable[[dict[str, Any]], Path]  # (all that the results depend on) -> where they go
log = logging.getLogger("cce")


@torch.inference_mode(False)
def harden(
    model: PathLike,
    concept: str,
    out: PathLike,
    *,
    erased: PathLike | None = None,
    strength: float = 1.0,
    images: PathLike | None = None,
    kind: str = "object",
    judge: PathLike = "auto",
    retain: Sequence[str] = (),
    rounds: int = USUAL_ROUNDS,
    budget: float = 1.0,
    **options: Unpack[RunOptions],
) -> Hardened:
    """Writes an erasure against `model`, and a report into the folder `<name of out>-hardening` beside it.

    An interrupted run resumes from that folder. `budget` scales hardening's updates, and never the audits'.
    """
    run = TargetRun(erased=erased, strength=strength, **options)
    hardening, path = _from_files(run, model, Concept.named(concept, kind), out, images, judge, retain, rounds, budget)

    def save(patch: Patch) -> Path:
        patch.save(path, run.overwrite)
        return path

    require_free(_folder_of(path), run.overwrite)
    return hardening.run(lambda identity: _folder_of(path), path.name, save, run.overwrite)


@torch.inference_mode(False)
def hardened_erasure(
    model: PathLike,
    concept: str,
    out: PathLike,
    *,
    erased: PathLike | None = None,
    strength: float = 1.0,
    images: PathLike | None = None,
    kind: str = "object",
    judge: PathLike = "auto",
    retain: Sequence[str] = (),
    rounds: int = USUAL_ROUNDS,
    budget: float = 1.0,
    **options: Unpack[RunOptions],
) -> Path:
    """The file that `harden` writes, for a caller that audits it. No audit with this `seed` shares a seed with it."""
    run = TargetRun(erased=erased, strength=strength, **options)
    hardening, path = _from_files(run, model, Concept.named(concept, kind), out, images, judge, retain, rounds, budget)
    with hardening.after_rounds(lambda identity: _folder_of(path), run.overwrite) as (patch, _, _):
        patch.save(path, run.overwrite)
    with suppress(OSError):
        _folder_of(path).rmdir()
    return path


def _folder_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}-hardening")


def _from_files(
    run: TargetRun,
    model: PathLike,
    concept: Concept,
    out: PathLike,
    images: PathLike | None,
    judge: PathLike,
    retain: Sequence[str],
    rounds: int,
    budget: float,
) -> tuple["Hardening", Path]:
    require_files("harden", model, run.erased)
    require_no_guard(run.guard)
    plan = Plan(concept, retain=[retain] if isinstance(retain, str) else retain, judge=str(judge), seed=run.seed)
    require_judge(plan.judge)
    path, target = safetensors_output(out, run.overwrite, model, run.erased), run.open(model)
    base, erasure = target.base, target.erasure
    if erasure and erasure.added_words:
        log.warning("An erasure file has no tokenizer, so it leaves out the tokens %s.", ", ".join(erasure.added_words))
    start = replace(erasure, added_words={}).applied_to(base) if erasure else base
    plan, facts = replace(plan, examples=run.examples(images, base)), erasure.facts() if erasure else None
    return Hardening(base, start, facts, plan, rounds, budget, run.loader, pick_device(run.device), run.progress), path


def require_no_guard(guard: object) -> None:
    if guard is not None:
        raise CCEError(
            f"The guard {getattr(guard, 'name', guard)} acts while sampling, so it cannot be merged into the weights "
            "that hardening writes. Harden the model without it."
        )


@dataclass(frozen=True)
class Hardening:
    """From checkpoints, for the verb and the hosts alike. Each stage loads its own models, and frees them."""

    base: Checkpoint
    start: Checkpoint  # it shares with the base the tensors that its erasure left alone
    erasure: ErasureFacts | None
    plan: Plan  # of the two audits, with all the user's examples
    rounds: int
    budget: float
    new_loader: Callable[[], Loader]
    device: torch.device
    progress: Progress

    def __post_init__(self) -> None:
        require_unet(self.base.architecture.family, "Hardening")
        require_weights_only(self.start, "harden it")
        require_range("The number of rounds", self.rounds, 1, MAX_ROUNDS)
        require_plain_words(self.plan.concept, self.base)
        if (examples := self.plan.examples) and len(examples) < 2 * MIN_EXAMPLES:
            raise CCEError(
                f"Hardening holds half of the examples out for its audits, so it needs {2 * MIN_EXAMPLES} or more, "
                f"not {len(examples)}."
            )

    def _half(self, parity: int) -> Plan:
        given = self.plan.examples
        return replace(self.plan, examples=given and given.only([i % 2 == parity for i in range(len(given))]))

    @cached_property
    def audit_plan(self) -> Plan:
        return self._half(0)

    @cached_property
    def own_plan(self) -> Plan:
        """All seeds follow from the plan's, so with another one the rounds share none with an audit."""
        return replace(self._half(1), seed=seeds_for("hardening", self.plan.seed, 1)[0], budget=self.budget)

    def run(self, folder_for: FolderFor, name: str, save: Callable[[Patch], Path], overwrite: bool = False) -> Hardened:
        """The erasure is saved last, so that an interrupted run has left no file that would stop its resuming."""
        with self.after_rounds(folder_for, overwrite) as (patch, rounds, journal):
            folder = journal.folder.parent
            changes = changes_between(self.base.weights, patch.weights)
            erasure = Erasure(name, "hardened", patch.weights, changes, record=patch.record)
            before = self._audit(self.start, self.erasure, folder / "before", journal)
            after = self._audit(erasure.applied_to(self.base), erasure.facts(), folder / "after", journal)
            hardened = Hardened(save(patch), folder, rounds, before, after)
            hardened.write()
        return hardened

    @contextmanager
    def after_rounds(self, folder_for: FolderFor, overwrite: bool) -> Iterator[tuple[Patch, list[Round], Journal]]:
        """What the rounds have stored is kept until the block succeeds."""
        setup, judging = self._load(self.start, self.own_plan)
        examples = self.plan.examples and self.plan.examples.digest
        identity = setup.identity | {"rounds": self.rounds, "examples": examples}
        folder = folder_for(identity)
        folder.mkdir(parents=True, exist_ok=True)
        with open_journal(folder, identity, overwrite, None, "hardening") as journal:
            patch, rounds = self._run_rounds(setup, judging, journal)
            del setup, judging
            yield patch, rounds, journal

    def _run_rounds(self, setup: Setup, judging: Judging, journal: Journal) -> tuple[Patch, list[Round]]:
        stage = _Stage(self.progress, "Preparing")
        forecast = Forecast(setup, stage)
        judge = judging.judge or similarity_judge(setup, judging.networks, forecast)
        evaluator = Evaluator(setup, judge, judging.networks, journal, forecast)
        rounds = Rounds(evaluator, judging.examples, usual_settings("harden", self.base))
        for number in range(1, self.rounds + 1):
            stage.name = f"Round {number} of at most {self.rounds}"
            done = rounds.next()
            rates = ", ".join(f"{label.lower()} {rate['value']:.0%}" for label, rate in done["rates"].items())
            log.info("Round %d searched, and erased what it found: %s.", number, rates)
            if number > 1 and not done["has_found"]:  # the first search says nothing about what hardening does
                break
        return self._patch(rounds), rounds.done

    def _patch(self, rounds: Rounds) -> Patch:
        """All that differs from the base, the first erasure's changes too."""
        edits = {name: lazy for name, lazy in self.start.weights.items() if lazy is not self.base.weights[name]}
        edits |= rounds.weights
        changed = (change.name for change in changes_between(self.base.weights, edits, self.progress))
        tensors = {name.removeprefix("unet."): edits[name].read().clone() for name in changed}
        settings = {"method": "harden", "rounds": len(rounds.done), "budget": self.budget, "seed": self.plan.seed}
        settings |= {"start": self.start.name, "retain": list(self.plan.retain)}
        return Patch(tensors, erasure_record(self.base, self.plan.concept, settings))

    def _load(self, tested: Checkpoint, plan: Plan) -> tuple[Setup, Judging]:
        release_memory()
        domain, loader = domain_of(self.base), self.new_loader()
        judging = prepare_judging(plan, domain, self.device, True, self.progress)
        backbone = loader.load(tested, None if tested is self.base else self.base)
        return Setup.of(backbone, loader.load(self.base), None, plan, domain), judging

    def _audit(self, tested: Checkpoint, erasure: ErasureFacts | None, folder: Path, journal: Journal) -> Report:
        def audit() -> dict[str, Any]:
            setup, judging = self._load(tested, self.audit_plan)
            stage = _Stage(self.progress, f"Audit of the model {folder.name} hardening", is_timed=True)
            report = run_audit(setup, folder, stage, erasure, overwrite=True, judging=judging)
            return {"facts": report.facts, "arms": {name: asdict(arm) for name, arm in report.arms.items()}}

        stored = journal.remember(folder.name, audit)
        return Report(stored["facts"], {name: Arm(**arm) for name, arm in stored["arms"].items()}, None, folder)


@dataclass
class _Stage:
    """A progress callback that names the stage. The forecast of the time left holds for audits only."""

    progress: Progress
    name: str
    is_timed: bool = False

    def __call__(self, update: Update) -> None:
        overall = update.overall if self.is_timed else None
        self.progress(replace(update, phase=f"{self.name}: {update.phase}", overall=overall))
