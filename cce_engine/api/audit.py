"""`cce audit`: is the concept really gone?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from typing_extensions import Unpack

from ..auditing.damage import require_judgeable
from ..auditing.evaluator import Evaluator
from ..auditing.facts import gather_facts
from ..auditing.forecast import Forecast
from ..auditing.journal import open_journal
from ..auditing.kept_pictures import require_not_kept
from ..auditing.plan import Plan
from ..auditing.procedure import Procedure
from ..auditing.report import Report, require_free
from ..auditing.setup import Setup
from ..core.choices import USUAL_FLOOR
from ..core.concepts import Concept
from ..core.progress import Progress
from ..files.paths import PathLike
from ..files.prompt_lists import read_prompt_list
from ..probes.probe import Probe
from ..runtime.devices import pick_device
from ..sampling.pipeline import PAPER_GUIDANCE
from ..weights.erasures import ErasureFacts
from .domains import domain_of
from .judge_names import require_judge
from .judges import Judging, load_clip, load_quality, prepare_judging, similarity_judge
from .options import TargetOptions, TargetRun
from .probes import choose_probes
from .repeat import repeating_command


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
    quality: bool = False,
    keep_pictures: bool = False,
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
    command, run = repeating_command(audit, dict(locals())), TargetRun(**options)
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
        quality=quality,
        keep_pictures=keep_pictures,
        probes=choose_probes(probes),
    )
    require_judge(plan.judge)
    folder = Path(out).expanduser()
    require_free(folder, run.overwrite)
    require_not_kept(folder, images, negatives)
    target, loader = run.open(model, concept), run.loader()
    plan = replace(plan, examples=run.examples(images, target.base), negatives=run.examples(negatives, target.base))
    domain = domain_of(target.base)
    judging = prepare_judging(plan, domain, pick_device(run.device), target.has_base, run.progress)
    tested = target.load_tested(loader)
    base = loader.load(target.base) if target.has_base else None
    setup = Setup.of(tested, base, target.defence, plan, domain)
    erasure = target.erasure.facts() if target.erasure else None
    pool = Path(shared) if shared else None
    return run_audit(setup, folder, run.progress, erasure, command, run.overwrite, pool, judging)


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
    clip = load_clip(setup, notes)
    quality = load_quality(setup, networks, clip, notes)
    with open_journal(folder, setup.identity | quality.identity, overwrite, shared) as journal:
        evaluator = Evaluator(setup, judge, networks, journal, forecast, quality)
        results = Procedure(evaluator, judging.examples, clip).run()
        facts = gather_facts(evaluator, results, erasure, command)
        facts["notes"] += notes
        report = Report(facts, evaluator.arms, results.saved.candidate.embedding if results.saved else None, folder)
        report.write(overwrite)
    return report
