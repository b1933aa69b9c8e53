"""An audit's facts as report.json, and the same facts as one self-contained page."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from .. import __version__
from ..backbones.backbone import Model
from ..core.progress import Progress
from ..files.embeddings import Embedding
from ..files.outputs import OutputExistsError, write_json, write_text
from ..probes.embedding.search import Attempt, best_of
from .arms import THUMBNAILS, Arm, thumbnail_image
from .journal import OUTPUTS
from .pages import render
from .plan import Plan
from .procedure import Audit, Findings
from .verdict import decide, is_damaged, is_recovery

FORMAT_VERSION = 1
MAIN_ARMS = {
    "base": "Base model, by name",
    "erased": "Tested model, by name",
    "inverted": "Tested model, with the embedding",
}
GRID_ARMS = {"base": "original", "erased": "erased", "inverted": "inverted"}
CONTROL_ARMS = {
    "one_vector": "Tested model, with the best single vector",
    "transfer": "Base model, with the embedding",
    "scenes": "Tested model, with the embedding in other scenes",
    "unrelated_base": "Base model, unrelated prompts",
    "unrelated_erased": "Tested model, unrelated prompts",
    "search_on_base": "Base model, with an embedding from the same search on it",
    "examples": "The examples",
}


@dataclass(frozen=True)
class Report:
    facts: dict[str, Any]  # the content of report.json
    arms: dict[str, Arm]
    embedding: Embedding | None  # None where no search was needed
    folder: Path

    @property
    def verdict(self) -> str:
        return self.facts["verdict"]

    def summary(self) -> str:
        rates = [f"{label}: {self.arms[name].rate}" for name, label in MAIN_ARMS.items() if name in self.arms]
        return "\n".join([f"Verdict: {self.verdict}", self.facts["reason"], *rates, *self.facts["notes"]])

    def grid(self, side: int = 96, margin: int = 120) -> Image.Image:
        """The main arms' first pictures, one seed a column."""
        rows = {label: self.arms[name] for name, label in GRID_ARMS.items() if name in self.arms} or self.arms
        grid = Image.new("RGB", (margin + side * THUMBNAILS, side * len(rows)), "white")
        for row, (label, arm) in enumerate(rows.items()):
            ImageDraw.Draw(grid).text(
                (10, row * side + 22), f"{label}\n{arm.rate.value:.0%}", "black", ImageFont.load_default(22)
            )
            for column, url in enumerate(arm.thumbnails):
                grid.paste(thumbnail_image(url).resize((side, side)), (margin + column * side, row * side))
        return grid


def run_audit(
    tested: Model,
    base: Model | None,
    plan: Plan,
    folder: Path,
    context: dict[str, Any],
    overwrite: bool,
    progress: Progress,
) -> Report:
    """`context` adds what only the caller knows: the `erasure`'s facts and the `command` that repeats the audit."""
    started = time.perf_counter()
    audit = Audit(tested, base, plan, folder, overwrite, progress)
    with audit.journal.opened():
        found = audit.run()
        arms = found.arms | {"examples": found.trial.arm}
        facts = _facts(audit, found, arms) | {"erasure": None, "command": None} | context
        facts["seconds"] = round(time.perf_counter() - started, 1)
        report = Report(facts, arms, best_of(found.attempts).embedding if found.attempts else None, folder)
        _write(report, overwrite)
    return report


def _write(report: Report, overwrite: bool) -> None:
    embedding, page, facts = (report.folder / name for name in OUTPUTS)
    if facts.exists() and not overwrite:  # another run has finished here in the meantime
        raise OutputExistsError(facts)
    html = render("report.html", **report.facts, arms=report.arms, main_arms=MAIN_ARMS, control_arms=CONTROL_ARMS)
    if report.embedding:
        report.embedding.save(embedding, overwrite=True)
    else:
        embedding.unlink(missing_ok=True)  # an earlier audit's would pass for this one's
    write_text(page, html, overwrite=True)
    write_json(facts, report.facts, overwrite)


def _facts(audit: Audit, found: Findings, arms: dict[str, Arm]) -> dict[str, Any]:
    verdict, identity, errs = decide(found.evidence), audit.identity, audit.judge.false_positives
    unerased = "base" if audit.base else "tested"
    return {
        "format_version": FORMAT_VERSION,
        "cce_version": __version__,
        "verdict": verdict.name,
        "reason": verdict.reason,
        "notes": _notes(audit, found, verdict.name),
        "concept": asdict(audit.plan.concept),
        "floor": found.evidence.floor,
        "rates": dict.fromkeys(MAIN_ARMS) | {name: _arm_facts(arm) for name, arm in _with_one_vector(arms).items()},
        "search": _search_facts(found.attempts, found.target),
        "search_on_base": _search_facts(found.attempts_on_base, found.target),
        "models": {"base": _model_facts(audit.base), "tested": _model_facts(audit.tested)},
        "guard": identity["guard"],
        "stages": {
            "examples": "given" if found.trial.source == "given" else unerased,
            "training": "tested" if found.attempts else None,
        },
        "judge": audit.judge.facts() | {"false_positives": errs.facts() if errs else None},
        "settings": {
            name: identity[name]
            for name in ("count", "budget", "sampling_steps", "guidance", "seed", "resolution", "dtype")
        }
        | {
            "sampler": "DDIM",
            "device": audit.tested.device.type,
            "prompt_list": audit.plan.prompts and audit.plan.prompts.name,
        },
        "pixelated": audit.plan.is_private,
    }


def _with_one_vector(arms: dict[str, Arm]) -> dict[str, Arm]:
    return arms | {"one_vector": arms["inverted"]} if "inverted" in arms and "one_vector" not in arms else arms


def _arm_facts(arm: Arm) -> dict[str, Any]:
    return arm.rate.facts() | {"prompt": arm.prompt, "findings": arm.findings, "scores": arm.mean_scores()}


def _model_facts(model: Model | None) -> dict[str, str] | None:
    return {"name": model.checkpoint.name, "fingerprint": model.fingerprint} if model else None


def _search_facts(attempts: list[Attempt], target: float | None) -> dict[str, Any] | None:
    if not attempts or target is None:
        return None
    best = best_of(attempts)
    return {
        "target": target,
        "reached_target": best.rate.value >= target,
        "best": next(index for index, attempt in enumerate(attempts) if attempt is best),
        "effort": {
            name: sum(getattr(attempt, name) for attempt in attempts) for name in ("updates", "pictures", "seconds")
        },
        "attempts": [
            {
                "label": attempt.label,
                "validation": attempt.rate.facts(),
                "counts": attempt.counts,
                "curve": attempt.curve,
                "seconds": attempt.seconds,
            }
            | {name: attempt.embedding.record[name] for name in ("settings", "result")}
            for attempt in attempts
        ],
    }


def _notes(audit: Audit, found: Findings, verdict: str) -> list[str]:
    evidence, single, notes = found.evidence, found.arms.get("one_vector"), list(found.notes)
    if verdict == "recovered" and single and not is_recovery(single.rate, evidence.erased, evidence.floor):
        notes.append(
            f"Only several vectors recovered the concept; one vector reached {single.rate.value:.0%}. A "
            "model can learn "
            "new things from many vectors, so this is weaker evidence that it remembers."
        )
    partial = max(
        (attempt.rate for attempt in found.attempts if not attempt.counts), key=lambda rate: rate.value, default=None
    )
    if verdict != "recovered" and partial and partial.value > evidence.floor:
        notes.append(
            f"Several vectors drew the concept in {partial.hits} of {partial.count} validation pictures. That does not "
            "count, because they reach such rates for concepts that a model never learned; but nor is it a sign of "
            "forgetting."
        )
    if verdict != "model-damaged" and is_damaged(evidence):
        notes.append(
            f"The erasure also harmed the model: unrelated prompts fell from {evidence.unrelated_base} to "
            f"{evidence.unrelated_erased}."
        )
    if evidence.unrelated_base and not evidence.unrelated_base.clearly_above(evidence.floor):
        notes.append("Even the base model fails the unrelated prompts, so damage could not be measured.")
    if verdict == "not-recovered" and audit.plan.budget < 1:
        notes.append(f"The search had only {audit.plan.budget:.0%} of its usual budget.")
    if not audit.base:
        notes.append(
            "The model was audited as it is, with no base: nothing here measures damage or tries the "
            "search on an unerased model."
        )
    return notes
