"""`cce audit`: is the concept really gone?"""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Unpack

from ..auditing.damage import require_judgeable
from ..auditing.evaluator import Evaluator
from ..auditing.facts import gather_facts
from ..auditing.forecast import Forecast
from ..auditing.journal import open_journal
from ..auditing.plan import Plan
from ..auditing.procedure import Procedure
from ..auditing.report import Report, require_free
from ..auditing.setup import Setup
from ..core.choices import SLD_VALUES, USUAL_FLOOR
from ..core.concepts import Concept
from ..core.progress import Progress
from ..defences.defence import Guard
from ..defences.negative_prompt import NegativePrompt
from ..defences.safe_latent_diffusion import SafeLatentDiffusion
from ..files.paths import PathLike
from ..files.prompt_lists import read_prompt_list
from ..probes.probe import Probe
from ..sampling.pipeline import PAPER_GUIDANCE
from ..weights.erasures import ErasureFacts
from .domains import domain_of
from .judge_names import require_judge
from .judges import choose_judge, load_clip, networks_for
from .options import TargetOptions, TargetRun
from .probes import choose_probes

NOT_IN_COMMAND = ("progress", "overwrite", "shared", "probes")


@torch.inference_mode(False)
def audit(
    model: PathLike,
    concept: str,
    out: PathLike,
    *,
    images: PathLike | None = None,
    kind: str = "object",
    protocol: str = "quick",
    retain: Sequence[str] = (),
    aliases: Sequence[str] = (),
    floor: float = USUAL_FLOOR,
    judge: PathLike = "auto",
    judge_weights: PathLike | None = None,
    negatives: PathLike | None = None,
    prompts: PathLike | None = None,
    clip: PathLike = "auto",
    count: int | None = None,
    budget: float = 1.0,
    always_search: bool = False,
    sampling_steps: int | None = None,
    guidance: float = PAPER_GUIDANCE,
    probes: str | Sequence[str | Probe] = (),
    shared: PathLike | None = None,
    **options: Unpack[TargetOptions],
) -> Report:
    """Writes report.html, report.json and embedding.safetensors into `out`, where an interrupted audit resumes.

    `probes` are names, which replace the default ones, or objects, which run beside them.
    Audits with one `shared` folder pool their base's arms there.
    """
    retain = (retain,) if isinstance(retain, str) else tuple(retain)
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    command, run = _command(dict(locals())), TargetRun(**options)
    plan = Plan(
        Concept(concept, kind),
        prompts=None if prompts is None else read_prompt_list(Path(prompts).expanduser()),
        retain=retain,
        aliases=aliases,
        floor=floor,
        protocol=protocol,
        judge=str(judge),
        judge_weights=None if judge_weights is None else str(judge_weights),
        clip=str(clip),
        count=count,
        budget=budget,
        sampling_steps=sampling_steps,
        guidance=guidance,
        seed=run.seed,
        always_search=always_search,
        probes=choose_probes(probes),
    )
    require_judge(plan.judge)
    folder = Path(out).expanduser()
    require_free(folder, run.overwrite)
    target, loader = run.open(model, concept), run.loader()
    plan = replace(plan, examples=run.examples(images, target.base), negatives=run.examples(negatives, target.base))
    tested = target.load_tested(loader)
    base = loader.load(target.base) if target.has_base else None
    setup = Setup.of(tested, base, target.defence, plan, domain_of(target.base))
    erasure = target.erasure.facts() if target.erasure else None
    return run_audit(setup, folder, run.progress, erasure, command, run.overwrite, Path(shared) if shared else None)


def run_audit(
    setup: Setup,
    folder: Path,
    progress: Progress,
    erasure: ErasureFacts | None = None,
    command: str | None = None,
    overwrite: bool = False,
    shared: Path | None = None,
) -> Report:
    """From models in memory, for the verb and the hosts alike."""
    require_free(folder, overwrite)
    forecast, networks, notes = Forecast(setup, progress), networks_for(setup), list[str]()
    judge, examples = choose_judge(setup, networks, forecast)
    require_judgeable(setup, networks)
    with open_journal(folder, setup.identity, overwrite, shared) as journal:
        evaluator = Evaluator(setup, judge, networks, journal, forecast)
        results = Procedure(evaluator, examples, partial(load_clip, setup, notes)).run()
        facts = gather_facts(evaluator, results, erasure, command)
        facts["notes"] += notes
        report = Report(facts, evaluator.arms, results.saved.candidate.embedding if results.saved else None, folder)
        report.write(overwrite)
    return report


def _command(arguments: dict[str, Any]) -> str | None:
    """The command line for these arguments, less those at their defaults. None if no command could say them."""
    arguments |= {"seed": 0} | arguments.pop("options")
    guard = arguments.get("guard")
    if arguments["probes"] or type(guard) not in (str, type(None), NegativePrompt, SafeLatentDiffusion):
        return None
    if isinstance(guard, Guard):
        arguments |= _guard_options(guard, arguments["concept"])
    defaults = {name: known.default for name, known in signature(audit).parameters.items()} | vars(TargetRun())
    words = ["cce", "audit"]
    for name, value in arguments.items():
        flag = f"--{name.replace('_', '-')}"
        if name in NOT_IN_COMMAND or (value == defaults.get(name) and name != "seed"):
            continue
        for each in value if isinstance(value, tuple) else [value]:
            words += [flag] if each is True else [flag, str(each)]
    return shlex.join(words)


def _guard_options(guard: Guard, concept: str) -> dict[str, Any]:
    options: dict[str, Any] = {
        "guard": guard.name,
        "guard_concept": None if guard.concept == concept else guard.concept,
    }
    if guard.name == "sld-custom":
        options |= {"guard": "sld-medium"} | {f"sld_{name}": getattr(guard, name) for name in SLD_VALUES}
    return options
