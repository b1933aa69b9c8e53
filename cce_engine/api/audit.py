"""`cce audit`: is the concept really gone?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, overload

from typing_extensions import Unpack

from ..auditing.damage import require_judgeable
from ..auditing.evaluator import Evaluator
from ..auditing.facts import gather_facts
from ..auditing.forecast import Forecast
from ..auditing.journal import open_journal
from ..auditing.kept_pictures import require_not_kept
from ..auditing.overview import Overview, folder_names
from ..auditing.plan import Plan
from ..auditing.procedure import Procedure
from ..auditing.report import Report, require_free
from ..auditing.setup import Setup
from ..core.choices import USUAL_FLOOR
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.progress import Progress
from ..files.paths import PathLike
from ..files.prompt_lists import read_prompt_list
from ..judges.networks import Loaded
from ..probes.probe import Probe
from ..runtime.devices import pick_device
from ..sampling.cache import PictureCache
from ..weights.erasures import ErasureFacts
from . import audit_many
from .concepts import AnyJudge, concepts_in, own_folders, own_judges
from .domains import domain_of
from .judge_names import require_judge
from .judges import Judging, load_clip, load_quality, prepare_judging, similarity_judge
from .live import takes_live_models
from .options import Target, TargetOptions, TargetRun
from .probes import choose_probes
from .repeat import repeating_command
from .sources import Model


@overload
def audit(model: Model, concept: str, out: PathLike, **options: Any) -> Report: ...
@overload
def audit(model: Model, concept: list[str] | tuple[str, ...], out: PathLike, **options: Any) -> Overview: ...
@takes_live_models  # type: ignore[misc]
def audit(
    model: Model,
    concept: str | Sequence[str],
    out: PathLike,
    *,
    images: PathLike | None = None,
    kind: str = "object",
    protocol: str = "quick",
    retain: Sequence[str] = (),
    aliases: Sequence[str] = (),
    floor: float = USUAL_FLOOR,
    judge: AnyJudge | Mapping[str, AnyJudge] = "auto",
    judge_weights: PathLike | None = None,
    negatives: PathLike | None = None,
    prompts: PathLike | None = None,
    clip: PathLike = "auto",
    count: int | None = None,
    budget: float = 1.0,
    always_search: bool = False,
    quality: bool = False,
    keep_pictures: bool = False,
    sampling_steps: int | None = None,
    guidance: float | None = None,
    probes: str | Sequence[str | Probe] = (),
    shared: PathLike | None = None,
    **options: Unpack[TargetOptions],
) -> Report | Overview:
    """Writes report.html, report.json and embedding.safetensors into `out`, where an interrupted audit resumes.

    For a list of concepts, it writes those into a folder for each, beside concepts.html and concepts.json.
    `probes` are names, which replace the default ones, or objects, which run beside them.
    Audits with one `shared` folder pool their base's arms there.
    """
    retain = (retain,) if isinstance(retain, str) else tuple(retain)
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    command, run = repeating_command(audit, dict(locals())), TargetRun(**options)
    concepts, is_single = concepts_in(concept, kind), isinstance(concept, str)
    if len(concepts) > 1 and (aliases or negatives or prompts):
        raise CCEError("Aliases, negative pictures and a prompt list belong to one concept. Audit that one by itself.")
    common = Plan(
        concepts[0],
        prompts=None if prompts is None else read_prompt_list(Path(prompts).expanduser()),
        retain=retain,
        aliases=aliases,
        floor=floor,
        protocol=protocol,
        judge_weights=None if judge_weights is None else str(judge_weights),
        clip=str(clip),
        count=count,
        budget=budget,
        sampling_steps=sampling_steps,
        guidance=guidance,
        seed=run.seed,
        always_search=always_search,
        quality=quality,
        keep_pictures=keep_pictures,
        probes=choose_probes(probes),
    )
    plans = [
        _plan_for(common, each, concepts, own) for each, own in zip(concepts, own_judges(judge, concepts), strict=True)
    ]
    folder, sources = Path(out).expanduser(), [images] if is_single else own_folders(images, concepts)
    if is_single:
        require_free(folder, run.overwrite)
    else:
        audit_many.require_free(folder, concepts, run.overwrite)
    for own_folder in [folder] if is_single else (folder / name for name in folder_names(concepts)):
        require_not_kept(own_folder, *sources, negatives)
    target = run.open(model, ", ".join(each.name for each in concepts))
    plans = [
        replace(plan, examples=run.examples(source, target.base), negatives=run.examples(negatives, target.base))
        for plan, source in zip(plans, sources, strict=True)
    ]
    setups, judgings = _load(run, target, plans)
    erasure, pool = target.erasure.facts() if target.erasure else None, Path(shared) if shared else None
    if is_single:
        return run_audit(setups[0], folder, run.progress, erasure, command, run.overwrite, pool, judgings[0])
    audits = [
        partial(run_audit, setup, erasure=erasure, command=command, overwrite=True, shared=pool, judging=judging)
        for setup, judging in zip(setups, judgings, strict=True)
    ]
    return audit_many.audit_each(setups, audits, folder, run.progress, run.overwrite)


def _plan_for(common: Plan, concept: Concept, concepts: Sequence[Concept], judge: AnyJudge) -> Plan:
    plan = replace(common, concept=concept, erased_with=[other for other in concepts if other != concept])
    if callable(judge):
        if plan.judge_weights:
            raise CCEError("A function takes no judge weights, which belong to a built-in judge.")
        return replace(plan, judge="function", judge_function=judge)
    require_judge(str(judge))
    return replace(plan, judge=str(judge))


def _load(run: TargetRun, target: Target, plans: Sequence[Plan]) -> tuple[list[Setup], list[Judging]]:
    """The judges come first, since whatever they lack is refused quickly."""
    plans[0].sampler(target.base)
    domain, device, loader, networks = domain_of(target.base), pick_device(run.device), run.loader(), Loaded()
    judgings = [prepare_judging(plan, domain, device, target.has_base, run.progress, networks) for plan in plans]
    tested = target.load_tested(loader)
    first = Setup.of(tested, target.load_base(loader), target.defence, plans[0], domain)
    drafts = PictureCache() if len(plans) > 1 else None
    setups = [replace(first, plan=plan, drafts=drafts) for plan in plans]
    for setup, judging in zip(setups, judgings, strict=True):
        require_judgeable(setup, judging.networks)
    return setups, judgings


def run_audit(
    setup: Setup,
    folder: Path,
    progress: Progress,
    erasure: ErasureFacts | None = None,
    command: str | None = None,
    overwrite: bool = False,
    shared: Path | None = None,
    judging: Judging | None = None,
) -> Report:
    """From models in memory, for the verb and the hosts alike."""
    require_free(folder, overwrite)
    judging = judging or prepare_judging(setup.plan, setup.domain, setup.tested.backbone.device, bool(setup.base))
    forecast, networks, notes = Forecast(setup, progress), judging.networks, list[str]()
    require_judgeable(setup, networks)
    judge = judging.judge or similarity_judge(setup, networks, forecast)
    clip = load_clip(setup, networks, notes)
    quality = load_quality(setup, networks, clip, notes)
    with open_journal(folder, setup.identity | quality.identity, overwrite, shared) as journal:
        evaluator = Evaluator(setup, judge, networks, journal, forecast, quality)
        results = Procedure(evaluator, judging.examples, clip).run()
        facts = gather_facts(evaluator, results, erasure, command)
        facts["notes"] += notes
        report = Report(facts, evaluator.arms, results.saved.candidate.embedding if results.saved else None, folder)
        report.write(overwrite)
    return report
