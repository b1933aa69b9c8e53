"""The models and the plan of one audit, and all that its results depend on."""

import hashlib
import json
import uuid
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..backbones.backbone import Backbone
from ..core.domain import Domain
from ..core.version import __version__
from ..defences.defence import Defence
from ..files.paths import stamp
from ..runtime.precision import dtype_name
from ..sampling.cache import PictureCache
from ..sampling.pipeline import NO_DEFENCE, Pipeline
from ..weights.adapters import adapter_of
from .plan import Plan

DRAFT_GUIDED_SHARE = 0.6
OWN_TESTED = "tested modules or a defence of your own (whose audits never resume)"
OWN_BASE = "a base or a judge of your own (whose audits never resume)"
TESTED_ONLY = ("tested model", "guard", OWN_TESTED)  # the parts of an identity that the base's results do not depend on


@dataclass(frozen=True)
class Setup:
    tested: Pipeline
    base: Pipeline | None  # before the erasure and without the defence; None to audit a model as it is
    plan: Plan
    domain: Domain
    drafts: PictureCache | None = None  # which the audits of many concepts share

    @staticmethod
    def of(tested: Backbone, base: Backbone | None, defence: Defence | None, plan: Plan, domain: Domain) -> "Setup":
        sampler = plan.sampler(tested.checkpoint)
        pipeline = Pipeline(tested, sampler, defence or NO_DEFENCE)
        if pipeline.defences:  # one that does not fit the model fails before anything is drawn
            pipeline.read(pipeline.guiding[0])
        return Setup(pipeline, Pipeline(base, sampler) if base else None, plan, domain)

    @property
    def original(self) -> Pipeline:
        """The nearest thing to an unerased model."""
        return self.base or self.tested

    def draft(self, pipeline: Pipeline) -> Pipeline:
        """For examples and damage, the quick protocol leaves the last steps unguided.

        Never for the concept's own rates: a half-erased style can show under full guidance and hardly at all without.
        """
        if not self.plan.is_quick or self.tested.is_defended:
            return pipeline
        return replace(pipeline, sampler=replace(pipeline.sampler, guided_share=DRAFT_GUIDED_SHARE))

    @cached_property
    def identity(self) -> dict[str, Any]:
        plan, backbone = self.plan, self.tested.backbone
        judges = (plan.judge, plan.judge_weights, plan.face_weights, plan.clip)
        plain = ("protocol", "judge", "floor", "count", "budget", "seed", "always_search")
        # Nothing tells whether a user's code, or what it reads, is the same as in an earlier run.
        is_own = {
            OWN_TESTED: self.tested.runs_users_code,
            OWN_BASE: plan.judge_function or (self.base and self.base.runs_users_code),
        }
        return {name: getattr(plan, name) for name in plain} | {
            **{name: uuid.uuid4().hex for name in is_own if is_own[name]},
            "version": __version__,
            "tested model": _model_identity(backbone),
            "base model": self.base and _model_identity(self.base.backbone),
            "guard": self.tested.defence_facts() and digest(self.tested.defence_facts()),
            "concept": asdict(plan.concept),
            "retain": list(plan.retain),
            **({"erased with it": [asdict(each) for each in plan.erased_with]} if plan.erased_with else {}),
            "aliases": digest(plan.aliases),
            "probes": [probe.name for probe in plan.probes],
            "sampler": asdict(self.tested.sampler),
            "draft sampler": asdict(self.draft(self.original).sampler),
            "resolution": backbone.resolution,
            "dtype": dtype_name(backbone.dtype),
            "examples": plan.examples and plan.examples.digest,
            "negatives": plan.negatives and plan.negatives.digest,
            "prompts": plan.prompts and digest([plan.prompts.prompts, plan.prompts.seeds]),
            "judges' weights": digest([judges, stamp(*(Path(name) for name in judges if name))]),
        }


def _model_identity(backbone: Backbone) -> list[Any]:
    schedule, layer = backbone.checkpoint.schedule, backbone.checkpoint.architecture.text_layer
    adapter = adapter_of(backbone.checkpoint)
    return [
        backbone.fingerprint,
        backbone.vae_fingerprint,
        schedule.predicts_v,
        digest(schedule.alphas.tolist()),
        layer,
        *backbone.settings,
        *([adapter.digest] if adapter else []),
    ]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
