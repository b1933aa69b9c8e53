"""`cce audit`: is the concept really gone?"""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..auditing.journal import require_free
from ..auditing.plan import Plan
from ..auditing.report import Report, run_audit
from ..backbones.backbone import Builder, checked_resolution
from ..core.concepts import Concept
from ..core.progress import Progress, silent
from ..defences.defence import Guard, SafeLatentDiffusion
from ..files.paths import PathLike
from ..files.pictures import load_examples
from ..files.prompt_lists import read_prompt_list
from ..sampling.pipeline import PAPER_GUIDANCE
from .loading import open_subject, resolve_guard
from .sources import resolve


def audit(
    model: PathLike,
    concept: str,
    out: PathLike,
    *,
    erased: PathLike | None = None,
    guard: Guard | str | None = None,
    images: PathLike | None = None,
    kind: str = "object",
    judge: PathLike = "auto",
    judge_weights: PathLike | None = None,
    negatives: PathLike | None = None,
    prompts: PathLike | None = None,
    clip: PathLike = "auto",
    count: int | None = None,
    budget: float = 1.0,
    always_search: bool = False,
    shared: PathLike | None = None,
    sampling_steps: int | None = None,
    guidance: float = PAPER_GUIDANCE,
    seed: int = 0,
    resolution: int | None = None,
    weights: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Report:
    """Writes report.html, report.json and embedding.safetensors into `out`, where an interrupted audit resumes."""
    command = _command(locals())
    plan = Plan(
        Concept(concept, kind),
        prompts=None if prompts is None else read_prompt_list(Path(prompts).expanduser()),
        judge=str(judge),
        judge_weights=None if judge_weights is None else str(judge_weights),
        clip=str(clip),
        count=count,
        budget=budget,
        sampling_steps=sampling_steps,
        guidance=guidance,
        seed=seed,
        always_search=always_search,
        shared=None if shared is None else Path(shared),
    )
    folder = Path(out).expanduser()
    require_free(folder, overwrite)
    subject = open_subject(model, erased, resolve_guard(guard, concept), weights, progress)
    side = checked_resolution(subject.base, resolution)
    if images is not None:
        plan = replace(plan, examples=load_examples(resolve(images), side, progress))
    if negatives is not None:
        plan = replace(plan, negatives=load_examples(resolve(negatives), side, progress))
    builder, erasure = Builder(device, dtype, resolution, progress), subject.erasure
    base = builder.build(subject.base) if subject.has_base else None
    context = {
        "command": command,
        "erasure": erasure and {"summary": erasure.summary(), "changed": len(erasure.changes)},
    }
    return run_audit(subject.build_tested(builder), base, plan, folder, context, overwrite, progress)


def _command(arguments: dict[str, Any]) -> str:
    """The command line for these arguments, less those that stand at their defaults."""
    defaults = (audit.__kwdefaults__ or {}) | {"seed": None}
    options = {name: value for name, value in arguments.items() if value != defaults.get(name)}
    guard = options.get("guard")
    if isinstance(guard, Guard):
        options |= {"guard": guard.name} | (
            {"guard_concept": guard.concept} if guard.concept != options["concept"] else {}
        )
        if isinstance(guard, SafeLatentDiffusion) and guard.name == "sld-custom":
            options |= {"guard": "sld-medium"} | {
                f"sld_{name}": value for name, value in asdict(guard).items() if name != "concept"
            }
    words = ["cce", "audit"]
    for name in (name for name in options if name not in ("progress", "overwrite", "shared")):
        words += [f"--{name.replace('_', '-')}", *([] if options[name] is True else [str(options[name])])]
    return shlex.join(words)
