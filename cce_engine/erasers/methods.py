"""The erasers by name, with the settings that their authors published."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.student import is_any, is_cross_attention, is_text_projection, is_unconditional
from ..core.choices import ERASURE_METHODS, MAX_BATCH, MAX_EXAMPLES, MAX_SEED, MAX_STEPS
from ..core.concepts import Concept
from ..core.domain import Domain
from ..core.errors import CCEError, require_choice, require_range
from ..core.progress import Progress
from ..files.embeddings import Embedding
from ..files.examples import Examples
from ..files.tensors import LazyTensor, Weights, write_tensor_file
from ..weights.architecture import NETWORKS
from ..weights.changes import changes_between
from ..weights.checkpoint import Checkpoint
from ..weights.families import FLUX, SDXL, Family
from ..weights.fingerprint import fingerprint_of
from .ac import erase_ac
from .esd import erase_esd
from .fmn import erase_fmn
from .job import Hyperparameters, Job
from .sa import REPLAY_PROMPTS, erase_sa
from .uce import erase_uce

# What takes the concept's place, from the paper's Appendix A.
REPLACEMENTS = {
    "object": ["kangaroo"],
    "style": ["photorealism"],
    "identity": ["middle-aged person"],
    "nudity": ["person wearing clothes"],
}
LIMITS = {
    "steps": (1, MAX_STEPS),
    "learning_rate": (1e-10, 1),
    "batch_size": (1, MAX_BATCH),
    "pictures": (1, MAX_EXAMPLES),
    "sampling_steps": (1, 1000),
}


@dataclass(frozen=True)
class Method:
    erase: Callable[[Job], dict[str, Tensor]]
    published: Hyperparameters
    takes: tuple[str, ...] = ()  # of replacement, preserve and images
    for_sdxl: Mapping[str, Any] = field(default_factory=dict)  # where its authors published other numbers
    for_flux: Mapping[str, Any] | None = None  # None where they published no method for it

    def published_for(self, family: Family) -> Hyperparameters:
        return replace(self.published, **{SDXL: self.for_sdxl, FLUX: self.for_flux}.get(family) or {})


_AC = Hyperparameters(100, 1.6e-5, 8, 1000, layers=is_text_projection, replacements=REPLACEMENTS)
_SA = Hyperparameters(50_000, 4e-5, 4, 1000, replacements=REPLACEMENTS, kept_prompts=REPLAY_PROMPTS)
METHODS = {
    "esd-x": Method(
        erase_esd,
        Hyperparameters(1000, 1e-5, 1, layers=is_cross_attention),
        for_sdxl={"steps": 200, "learning_rate": 2e-4},
        for_flux={"steps": 1400, "learning_rate": 1e-4, "sampling_steps": 28},
    ),
    "esd-u": Method(erase_esd, Hyperparameters(1000, 1e-5, 1, layers=is_unconditional), for_sdxl={"steps": 200}),
    "uce": Method(erase_uce, Hyperparameters(), ("replacement", "preserve"), for_flux={}),
    "sa": Method(erase_sa, _SA, ("replacement", "preserve")),
    "fmn": Method(erase_fmn, Hyperparameters(35, 2e-6, 1, 8, layers=is_any), ("images",)),
    "ac": Method(partial(erase_ac, model_based=True), _AC, ("replacement",)),
    "ac-noise": Method(partial(erase_ac, model_based=False), _AC, ("replacement",)),
}
HARDENING = Hyperparameters(400, 2e-5, 4, 128, 16, is_any, kept_prompts=REPLAY_PROMPTS)  # the updates are of one round


def require_published(method: str, model: Checkpoint) -> None:
    if model.architecture.family == FLUX and METHODS[method].for_flux is None:
        offered = " or ".join(name for name, known in METHODS.items() if known.for_flux is not None)
        raise CCEError(f"The method {method} is written for a UNet, which {FLUX.name} lacks. Use {offered}.")


@dataclass(frozen=True)
class Patch:
    tensors: dict[str, Tensor]  # replacement values, under diffusers' UNet names or other networks' whole ones
    record: dict[str, Any]

    @property
    def weights(self) -> Weights:
        """Under a checkpoint's names."""
        return {
            name if name.split(".")[0] in NETWORKS else f"unet.{name}": LazyTensor.of(tensor)
            for name, tensor in self.tensors.items()
        }

    def save(self, path: Path, overwrite: bool = False) -> None:
        write_tensor_file(path, self.tensors, "erasure", self.record, overwrite)


@dataclass(frozen=True)
class Eraser:
    """A method and the user's changes to it, checked before any model loads. None leaves a choice to the method."""

    method: str
    steps: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    pictures: int | None = None
    replacement: str | None = None
    preserve: Sequence[str] = ()
    sampling_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("method", self.method, ERASURE_METHODS)
        require_range("The seed", self.seed, 0, MAX_SEED)
        for name, value in self._changes().items():
            if not getattr(METHODS[self.method].published, name):
                raise CCEError(f"The method {self.method} has no use for {name.replace('_', ' ')}.")
            require_range(f"The eraser's {name.replace('_', ' ')}", value, *LIMITS[name])
        for name in ("replacement", "preserve"):
            self.require_use(name, getattr(self, name))

    def require_use(self, name: str, value: Any) -> None:
        if value and name not in METHODS[self.method].takes:
            raise CCEError(f"The method {self.method} has no use for {name}.")

    def _changes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LIMITS if getattr(self, name) is not None}

    def smallest(self) -> dict[str, Any]:
        """Changes that make a run as short as it can be, at a learning rate that still moves the weights."""
        least = {"steps": 2, "learning_rate": 1e-3, "batch_size": 1, "pictures": 1}
        return {name: value for name, value in least.items() if getattr(METHODS[self.method].published, name)}

    def run(
        self,
        base: Backbone,
        concepts: Mapping[Concept, Examples | None],
        domain: Domain,
        usual: Hyperparameters,
        progress: Progress,
        embedding: Embedding | None = None,
    ) -> Patch:
        """The usual number of updates is for each concept. With an `embedding`, it erases that in place of the name."""
        require_published(self.method, base.checkpoint)
        method, jobs = METHODS[self.method], []
        settings = replace(replace(usual, steps=usual.steps * len(concepts)), **self._changes())
        for concept, examples in concepts.items():
            self.require_use("images", examples)
            templates, others = domain.templates[concept.kind], [other for other in concepts if other != concept]
            given = (self.seed, progress, self.replacement, self.preserve, examples)
            jobs.append(Job(base, concept, templates, settings, *given, erased_with=others))
        job = replace(jobs[0], others=jobs[1:])
        used = asdict(self) | {name: getattr(settings, name) or None for name in LIMITS}
        if "replacement" in method.takes:
            used["replacement"] = ", ".join(dict.fromkeys(each.replacement_name for each in jobs))
        if embedding:
            job, used["embedding"] = _with_embedding(job, embedding), embedding.token
        else:
            for concept in concepts:
                require_plain_words(concept, base.checkpoint)
        if job.others:
            used["concepts"] = [asdict(concept) for concept in concepts]
        patch = Patch(method.erase(job), erasure_record(base.checkpoint, job.concept, used))
        if not changes_between(base.checkpoint.weights, patch.weights):
            raise CCEError(
                "The eraser changed no weight beyond rounding. Give it more steps or a higher learning rate."
            )
        return patch


def erasure_record(base: Checkpoint, concept: Concept, settings: dict[str, Any]) -> dict[str, Any]:
    made_from = {"model_fingerprint": fingerprint_of(base), "model": {"name": base.name}}
    return made_from | {"concept": asdict(concept), "settings": settings}


def require_plain_words(concept: Concept, model: Checkpoint) -> None:
    """The tokenizer would spell an embedding's name out, and those letters would be erased."""
    for token in re.findall(r"<[^<>]+>|embedding:\S+", concept.name.lower()):
        if token not in map(str.lower, model.added_words):
            raise CCEError(
                f"{token} names an embedding that the model does not have, so only those letters would be erased. "
                "Name the concept in plain words. When erasing, give the embedding's file with --embedding."
            )


def _with_embedding(job: Job, embedding: Embedding) -> Job:
    """Each vector becomes an added word of the text encoder, so the methods need no case for it."""
    base = job.base
    embedding.require_fit(base.text.widths, base.fingerprint)
    if not all(
        base.text.has_room(prompt, embedding.token, len(embedding.vectors)) for prompt in job.prompts(embedding.token)
    ):
        raise CCEError(f"The embedding's {len(embedding.vectors)} vectors do not fit into a prompt of this model.")
    words = {f"<cce-vector-{index}>": vector[None] for index, vector in enumerate(embedding.vectors)}
    text = replace(base.text, added_words={**base.text.added_words, **words})
    return replace(job, base=replace(base, text=text), learned_words=" ".join(words))
