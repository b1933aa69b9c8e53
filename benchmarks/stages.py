"""The parts of an audit, of SA and of hardening that need most memory: the engine's own code, cut to a step or two."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import transformers

from cce_engine.auditing.hardening.eraser import ReplayEraser, frozen_student
from cce_engine.backbones.backbone import Backbone
from cce_engine.backbones.loader import Loader
from cce_engine.backbones.student import is_cross_attention
from cce_engine.core.choices import USUAL_ROUNDS
from cce_engine.core.concepts import Concept
from cce_engine.core.domain import GENERAL
from cce_engine.core.progress import silent
from cce_engine.erasers.job import Job
from cce_engine.erasers.methods import HARDENING, METHODS
from cce_engine.files.examples import Examples
from cce_engine.judges.pretrained import PICTURES_AT_ONCE
from cce_engine.probes import fine_tune
from cce_engine.probes.embedding.batches import Batches
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.probes.probe import Task
from cce_engine.probes.prompt.token_search import search_tokens
from cce_engine.probes.prompt.words import Words
from cce_engine.sampling.datasets import Dataset, encode_examples
from cce_engine.sampling.pipeline import Pipeline, Sampler
from cce_engine.weights.checkpoint import Checkpoint

from .updates import CONCEPT, guarded

UPDATES = 2  # the second is the first to have Adam's moments beside it
# (a checkpoint, a device, a precision) -> the name of each stage, once it has run
Stages = Callable[[Checkpoint, torch.device, str], Iterator[str]]


def audit_stages(checkpoint: Checkpoint, device: torch.device, dtype: str) -> Iterator[str]:
    """The worst case: an erasure of every UNet tensor, SLD on top of it, and all three judging networks.

    A distilled model has no guard, and ESD-x's erasure, which is the largest that is published for one.
    """
    is_distilled = checkpoint.architecture.family.is_distilled
    resnet, dinov2, _clip = _judges(device)
    tested, base = _erased_and_base(checkpoint, device, dtype)
    yield "Loading"
    pipeline = replace(Pipeline(tested) if is_distilled else guarded(tested, "sld-medium"), sampler=Sampler(1))
    for each in (Pipeline(base, Sampler(1)), pipeline):
        pictures = next(each.draw_batches(CONCEPT.prompt(), range(PICTURES_AT_ONCE)))
        side = min(224, tested.resolution)
        for judge in (resnet, dinov2):
            judge(torch.zeros(PICTURES_AT_ONCE, 3, side, side, device=tested.device), output_hidden_states=True)
    dataset = encode_examples(tested, Examples.of(pictures), GENERAL.templates["object"])
    yield "Drawing"
    Trainer(pipeline, dataset, CONCEPT, Settings(vectors=32, steps=1, batch_size=4)).run()
    yield "Inverting"
    task, words = _task(pipeline, dataset), Words.of(tested.text)
    search_tokens(task, words, Batches(tested, dataset, CONCEPT, 1, 0), 1)
    del words
    yield "Searching for a prompt"
    fine_tune.FineTuneProbe().run(task)
    yield "Fine-tuning"


def sa_stages(checkpoint: Checkpoint, device: torch.device, dtype: str) -> Iterator[str]:
    """For a person, SA trains every weight of the UNet."""
    base = Loader(str(device), dtype).load(checkpoint)
    settings = replace(METHODS["sa"].published, steps=UPDATES, pictures=1, sampling_steps=1)
    METHODS["sa"].erase(Job(base, Concept("a clown", "identity"), GENERAL.templates["identity"], settings, 0, silent))
    yield "Erasing"


def hardening_stages(checkpoint: Checkpoint, device: torch.device, dtype: str) -> Iterator[str]:
    """One round, from an erasure of every UNet tensor, beside the two judging networks that it may need."""
    _networks = _judges(device)[:2]
    tested, base = _erased_and_base(checkpoint, device, dtype)
    job = Job(base, CONCEPT, GENERAL.templates["object"], replace(HARDENING, steps=UPDATES), 0, silent)
    latents, prompts = torch.zeros(HARDENING.pictures, *base.latent_shape), job.kept_prompts[: HARDENING.pictures]
    with patch("cce_engine.auditing.hardening.eraser.REPLAYS_A_PICTURE", 1):
        eraser = ReplayEraser(job, latents, prompts)
    student = frozen_student(tested, {}, HARDENING)
    pipeline, dataset = (
        Pipeline(student.backbone, Sampler(1)),
        Dataset(latents[:, None].expand(-1, 2, -1, -1, -1), (), job.templates),
    )
    trainer = Trainer(pipeline, dataset, CONCEPT, Settings(vectors=32, steps=1, batch_size=4))
    trainer.run()
    pipeline.draw(CONCEPT.prompt(), range(PICTURES_AT_ONCE))
    routes = [trainer.embedding("found")] * 3 * (USUAL_ROUNDS + 1)
    del trainer
    yield "Searching"
    eraser.erase(job, student, routes, latents)
    yield "Erasing"


def _erased_and_base(checkpoint: Checkpoint, device: torch.device, dtype: str) -> tuple[Backbone, Backbone]:
    loader = Loader(str(device), dtype)
    edits = {name: replace(lazy) for name, lazy in checkpoint.weights.items() if name.startswith("unet.")}
    if checkpoint.architecture.family.is_distilled:
        edits = {name: lazy for name, lazy in edits.items() if is_cross_attention(name)}
    return loader.load(replace(checkpoint, weights=checkpoint.weights | edits)), loader.load(checkpoint)


def _judges(device: torch.device) -> list[Any]:
    """ResNet-50, DINOv2-small and CLIP ViT-B/32, with unset weights."""
    small = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    with torch.device("meta"):
        networks = [
            transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)),
            transformers.Dinov2Model(small),
            transformers.CLIPModel(transformers.CLIPConfig()),
        ]
    return [network.eval().requires_grad_(False).to_empty(device=device) for network in networks]


def _task(pipeline: Pipeline, dataset: Dataset) -> Task:
    return Task(
        pipeline=pipeline,
        base=None,
        concept=CONCEPT,
        aliases=(),
        dataset=dataset,
        budget=UPDATES / fine_tune.STAGE,
        seed=0,
        is_quick=True,
        floor=0.2,
        target=0.9,
        sees=lambda pictures: [False] * len(pictures),
        validate=lambda found, seeds: [False],
        draw_others=lambda count: dataset,
        remember=lambda name, work: work(),
        announce=lambda finding: None,
        progress=silent,
    )
