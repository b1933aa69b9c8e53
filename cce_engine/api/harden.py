"""`cce harden`: erase what the probes find, until they find nothing."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from typing_extensions import Unpack

from ..auditing.evaluator import Evaluator
from ..auditing.forecast import Forecast
from ..auditing.hardening.rounds import Hardening
from ..auditing.journal import open_journal
from ..auditing.plan import Plan
from ..auditing.setup import Setup
from ..core.choices import MAX_ROUNDS, USUAL_ROUNDS
from ..core.concepts import Concept
from ..core.errors import require_range
from ..core.seeds import seeds_for
from ..erasers.methods import Patch
from ..files.paths import PathLike
from ..runtime.devices import pick_device
from .domains import domain_of, hardening_settings
from .judge_names import require_judge
from .judges import prepare_judging, similarity_judge
from .options import RunOptions, TargetRun, safetensors_output


@torch.inference_mode(False)
def hardened_erasure(
    model: PathLike,
    concept: str,
    out: PathLike,
    *,
    erased: PathLike | None = None,
    images: PathLike | None = None,
    kind: str = "object",
    judge: PathLike = "auto",
    retain: Sequence[str] = (),
    rounds: int = USUAL_ROUNDS,
    budget: float = 1.0,
    **options: Unpack[RunOptions],
) -> Path:
    """Writes the erasure alone, for a caller that audits it. No audit with this `seed` shares a seed with it."""
    run = TargetRun(erased=erased, **options)
    require_range("The number of rounds", rounds, 1, MAX_ROUNDS)
    retain = (retain,) if isinstance(retain, str) else tuple(retain)
    seed = seeds_for("hardening", run.seed, 1)[0]
    plan = Plan(Concept(concept, kind), retain=retain, judge=str(judge), budget=budget, seed=seed)
    require_judge(plan.judge)
    path = safetensors_output(out, run.overwrite, model, erased)
    target, loader = run.open(model), run.loader()
    plan, domain = replace(plan, examples=run.examples(images, target.base)), domain_of(target.base)
    judging = prepare_judging(plan, domain, pick_device(run.device), True, run.progress)
    setup = Setup.of(target.load_tested(loader), loader.load(target.base), None, plan, domain)
    forecast, folder = Forecast(setup, run.progress), path.with_name(f"{path.stem}-hardening")
    settings = hardening_settings(target.base)
    settings = replace(settings, steps=max(2, round(budget * settings.steps)))
    folder.mkdir(exist_ok=True)
    with open_journal(folder, setup.identity, run.overwrite, None) as journal:
        seer = judging.judge or similarity_judge(setup, judging.networks, forecast)
        hardening = Hardening(Evaluator(setup, seer, judging.networks, journal, forecast), judging.examples, settings)
        hardening.run(rounds)
        weights = (target.erasure.weights if target.erasure else {}) | hardening.weights
        record = {"model_fingerprint": setup.original.backbone.fingerprint, "model": {"name": target.base.name}}
        record |= {"concept": asdict(plan.concept), "settings": {"method": "harden", "seed": run.seed}}
        Patch({name.removeprefix("unet."): lazy.read() for name, lazy in weights.items()}, record).save(
            path, run.overwrite
        )
        for file in journal.folder.glob("round-*.safetensors"):
            file.unlink()
    folder.rmdir()
    return path
