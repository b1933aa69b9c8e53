"""What the tab's buttons do. Each task checks the form, runs the command, and tells the host what it made."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cce_engine import lab
from cce_engine.core.errors import CCEError
from cce_engine.files.host_folders import Listing, find, free_names, unfinished_or_new
from cce_engine.files.paths import safe_name
from cce_engine.files.reading import read_json, read_text

from . import embeddings, host
from .form import MAIN_PROBE, NONE, Form, in_tab_words
from .job import Job
from .panel import Audit, Outcome

MODEL_FIELDS = ("model", "erased", "weights")
SEARCH_FIELDS = ("concept", "kind", *MODEL_FIELDS, "guard", "images", "resolution", "seed")
INVERT_NUMBERS, AUDIT_NUMBERS = ("vectors", "steps", "batch_size"), ("count", "budget")


@dataclass(frozen=True)
class Task:
    title: str
    run: Callable[[Job, Form], Outcome]
    fields: tuple[str, ...]  # those that say what it tests


def _source(listing: Listing, name: str) -> Path | str:
    """What is bundled keeps its name, which reports then show."""
    return name if name in lab.BUNDLED else find(listing, name)


def _model(form: Form) -> dict[str, Any]:
    erased = None if form.erased == NONE else _source(host.erasures(), form.erased)
    return {"model": _source(host.models(), form.model), "erased": erased, "weights": form.weights}


def _search(form: Form, numbers: tuple[str, ...]) -> dict[str, Any]:
    if not form.concept.strip():
        raise CCEError("Name the concept in --concept.")
    given = {name: getattr(form, name) or None for name in ("resolution", "seed", *numbers)}
    guard = None if form.guard == NONE else form.guard
    return _model(form) | host.device() | given | {"concept": form.concept, "kind": form.kind, "guard": guard}


def _judge(form: Form) -> dict[str, Any]:
    is_face = form.judge == "face" or (form.judge, form.kind) == ("auto", "identity")
    return {"judge": find(host.judges(), form.judge), "judge_weights": host.face_folder() if is_face else None}


@contextmanager
def _gathered(files: list[Path]) -> Iterator[Path | None]:
    """Gradio keeps each upload in a folder of its own."""
    if len({file.name.casefold() for file in files}) < len(files):
        raise CCEError("Two of the uploaded files have the same name. Rename one.")
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            shutil.copy(file, folder)
        try:
            yield Path(folder) if files else None
        except CCEError as error:
            raise CCEError(in_tab_words(str(error), Path(folder))) from None


def _word(form: Form) -> str:
    """The host takes a file's name for its trigger word, so the bare concept would change every prompt that has it."""
    return form.name.strip() or f"cce-{form.concept}"


def _offered(file: Path, form: Form) -> list[str]:
    """Gives the embedding to the host, and says how to draw with it."""
    try:
        word = embeddings.offer(file, host.embeddings_folder(), _word(form))
    except CCEError as error:
        return [f"The web UI did not get the embedding. {error}"]
    if word is None:
        return ["The web UI cannot draw with this model, so the embedding works only in ComfyUI and the cce command."]
    host.reload_embeddings()
    if form.erased == NONE:
        how = [f"Pick the checkpoint {form.model} at the top of the page, and type that word in a prompt."]
    else:
        how = [
            f"The erasure does not act in txt2img or img2img. {form.model} knows the concept anyway, so its pictures "
            "show no recovery. Press “Save merged checkpoint”, pick that at the top of the page, and then type the "
            "word in a prompt. SPM and Receler cannot be merged: draw with those in ComfyUI or the cce command."
        ]
    if form.guard != NONE:
        how.append(f"Turn on the guard {form.guard} under “CCE guard” as well, or the pictures show no recovery.")
    return [f"Saved the embedding {word}.", *how]


def invert(job: Job, form: Form) -> Outcome:
    options = _search(form, INVERT_NUMBERS)
    with _gathered(form.files()) as images, host.device_lent():
        file = host.results_folder() / f"{next(free_names([host.results_folder()], _word(form)))}.safetensors"
        job.run("invert", options | {"images": images, "out": file}, form.variables())
        return Outcome([*_offered(file, form), f"The file is outputs/cce/{file.name}."])


def audit(job: Job, form: Form) -> Outcome:
    probes = ",".join([MAIN_PROBE, *sorted(form.probes)])
    options = _search(form, AUDIT_NUMBERS) | _judge(form) | {"alias": form.aliases(), "probes": probes}
    # Named after the form, so that a cancelled audit finds its folder again and resumes.
    identity = ascii([options, sorted((file.name, file.stat().st_size) for file in form.files())])
    name = f"{safe_name(form.concept)}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    with _gathered(form.files()) as images, host.device_lent():
        folder = unfinished_or_new(host.results_folder() / name)
        job.run("audit", options | {"images": images, "out": folder, "overwrite": True}, form.variables())
        file = folder / "embedding.safetensors"
        offered = _offered(file, form) if file.exists() else []
    result = Audit(read_json(folder / "report.json"), job.result, read_text(folder / "report.html"))
    return Outcome([*offered, f"The audit's files are in outputs/cce/{folder.name}."], result)


def check(job: Job, form: Form) -> Outcome:
    options = _model(form) | host.device() | {"resolution": form.resolution or None}
    with host.device_lent():
        job.run("check", options, form.variables())
    return Outcome([], checkup=job.result)


def export(job: Job, form: Form) -> Outcome:
    if form.erased == NONE or form.model == "lab":
        raise CCEError("Choose one of the web UI's checkpoints, and the erasure to merge into it.")
    options = _model(form)
    name = next(free_names([host.checkpoints_folder()], f"{options['model'].stem}-{Path(options['erased']).stem}"))
    job.run("export", options | {"out": host.checkpoints_folder() / f"{name}.safetensors"}, form.variables())
    host.refresh_checkpoints()
    return Outcome([f"Saved the checkpoint {name}.safetensors. Refresh the list at the top of the page to pick it."])


TASKS = {
    "audit": Task("Audit", audit, (*SEARCH_FIELDS, "alias", "probes", "judge", *AUDIT_NUMBERS)),
    "invert": Task("Invert", invert, (*SEARCH_FIELDS, *INVERT_NUMBERS)),
    "check": Task("Check", check, (*MODEL_FIELDS, "resolution")),
    "export": Task("Save merged checkpoint", export, MODEL_FIELDS),
}
