"""What the tab's buttons do. Each task checks the form, runs the command, and tells the host what it made."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cce_engine.core.errors import CCEError
from cce_engine.files.host_folders import find, free_names, unfinished_or_new
from cce_engine.files.paths import safe_name
from cce_engine.files.reading import read_text

from . import host
from .job import Job

NONE = "none"


@dataclass(frozen=True)
class Form:
    """Numbers at 0 leave the choice to the command."""

    model: str
    erasure: str
    guard: str
    concept: str
    kind: str
    pictures: list[Any] | None
    name: str
    vectors: float
    steps: float
    batch_size: float
    count: float
    budget: float
    resolution: float
    seed: float
    weights: str
    trusts_pickles: bool

    def subject(self) -> dict[str, Any]:
        erased = None if self.erasure == NONE else find(host.erasures(), self.erasure)
        return {"model": find(host.models(), self.model), "erased": erased, "weights": self.weights}

    def search(self, *numbers: str) -> dict[str, Any]:
        given = {name: int(getattr(self, name) or 0) or None for name in ("resolution", "seed", *numbers)}
        guard = None if self.guard == NONE else self.guard
        return self.subject() | given | {"concept": self.concept, "kind": self.kind, "guard": guard}

    def files(self) -> list[Path]:
        return [Path(getattr(upload, "name", upload)) for upload in self.pictures or ()]

    def variables(self) -> dict[str, str]:
        return {"CCE_TRUST_PICKLE": "1"} if self.trusts_pickles else {}


@dataclass(frozen=True)
class Outcome:
    text: str
    report: str | None = None  # a whole HTML page


@contextmanager
def _gathered(files: list[Path]) -> Iterator[Path | None]:
    """Gradio keeps each upload in a folder of its own."""
    if len({file.name.casefold() for file in files}) < len(files):
        raise CCEError("Two of the uploaded files have the same name. Rename one.")
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            shutil.copy(file, folder)
        yield Path(folder) if files else None


def _said(job: Job) -> list[str]:
    return [line for line in job.lines if line.startswith(("Erasure ", "Warning: "))]


def invert(job: Job, form: Form) -> Outcome:
    # The host takes a file's name for its trigger word, so the bare concept would change every prompt that has it.
    name = next(free_names([host.embeddings_folder()], form.name.strip() or f"cce-{form.concept}"))
    options = form.search("vectors", "steps", "batch_size") | {"out": host.embeddings_folder() / f"{name}.safetensors"}
    with _gathered(form.files()) as images, host.device_lent():
        job.run("invert", options | {"images": images}, form.variables())
        host.reload_embeddings()
    return Outcome("\n".join([f"Saved the embedding {name}. Type that word in a prompt.", *_said(job)]))


def audit(job: Job, form: Form) -> Outcome:
    options = form.search("count") | {"budget": form.budget or None}
    # Named after the form, so that a cancelled audit finds its folder again and resumes.
    identity = ascii([options, sorted((file.name, file.stat().st_size) for file in form.files())])
    name = f"{safe_name(form.concept)}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    with _gathered(form.files()) as images, host.device_lent():
        folder = unfinished_or_new(host.audits_folder() / name)
        job.run("audit", options | {"images": images, "out": folder, "overwrite": True}, form.variables())
    return Outcome(f"The report and its embedding are in outputs/cce/{folder.name}.", read_text(folder / "report.html"))


def export(job: Job, form: Form) -> Outcome:
    if form.erasure == NONE or form.model == "lab":
        raise CCEError("Choose one of the host's checkpoints, and the erasure to merge into it.")
    options = form.subject()
    name = next(free_names([host.checkpoints_folder()], f"{options['model'].stem}-{options['erased'].stem}"))
    job.run("export", options | {"out": host.checkpoints_folder() / f"{name}.safetensors"}, form.variables())
    host.refresh_checkpoints()
    return Outcome(
        "\n".join([f"Saved the checkpoint {name}.safetensors. Refresh the host's list to pick it.", *_said(job)])
    )
