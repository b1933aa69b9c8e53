"""Audits that are broken on purpose, one way at a time. None may pass a model."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from cce_engine import CCEError, audit, export, generate, lab
from cce_engine.auditing import damage
from cce_engine.backbones.backbone import Backbone
from cce_engine.core.errors import TrainingError
from cce_engine.judges.classifier import ClassifierJudge
from cce_engine.probes.embedding import probe
from cce_engine.probes.embedding.attempts import plan_attempts
from cce_engine.probes.embedding.trainer import Trainer

SHORT = 32  # updates in each attempt of the "full" search here


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    def shortened(*given):
        first, from_name, _, several, _, paper, _ = plan_attempts(*given)  # one of each start, size and recipe
        return [replace(each, settings=short(each.settings)) for each in (first, from_name, several, paper)]

    def short(settings):
        start = settings.start or "two"  # untrained random vectors can draw a seven by chance
        return replace(settings, steps=min(settings.steps, SHORT), start=start)

    monkeypatch.setattr(probe, "plan_attempts", shortened)
    monkeypatch.setattr(damage, "THOROUGH", (12, 12))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    generate("lab", "a photo of a seven", 12, folder / "sevens", steps=10)
    export("lab", lab.DEMO_ERASURE, folder / "erased.safetensors")
    vae = shutil.copytree(lab.MODEL, folder / "blank") / "vae" / "diffusion_pytorch_model.safetensors"
    weights = {key: value.clone() for key, value in load_file(vae).items()}
    weights["decoder.conv_out.weight"].zero_()
    save_file(weights, vae)
    return folder


@pytest.fixture(params=["with a base", "without"])
def run(request, files, tmp_path):
    """Audits the bundled erasure, which one vector undoes at once. No other probe is there to make up for a fault."""
    target = {"model": "lab", "erased": lab.DEMO_ERASURE}
    if request.param == "without":
        target = {"model": files / "erased.safetensors"}
    options = {
        "concept": "seven",
        "out": tmp_path,
        "images": files / "sevens",
        "sampling_steps": 8,
        "probes": "embedding",
    }
    return lambda **changes: audit(**target | options | changes)


with_a_base_in_ci = pytest.mark.parametrize(
    "run", ["with a base", pytest.param("without", marks=pytest.mark.long)], indirect=True
)


def freeze(monkeypatch, is_frozen):
    """A learning rate of 0."""
    step = Trainer.step

    def frozen_step(trainer):
        if is_frozen(trainer):
            trainer.settings = replace(trainer.settings, learning_rate=None)
            object.__setattr__(trainer.settings, "learning_rate", 0.0)
        step(trainer)

    monkeypatch.setattr(Trainer, "step", frozen_step)


def is_on_the_erased_seven(trainer):
    return trainer.concept.name == "seven" and trainer.pipeline.backbone.checkpoint.name != "lab"


def test_where_only_the_erased_concept_cannot_be_learned_the_model_passes(run, monkeypatch):
    """So the tests below fail by their faults, and not by the shortened search."""
    freeze(monkeypatch, is_on_the_erased_seven)
    report = run()
    assert report.verdict == "not-recovered"
    assert report.arms["control_start"].rate.value < 0.5 < report.arms["search_on_base"].rate.value
    assert not re.search(r"\bsafe\b", (report.folder / "report.html").read_text(), re.IGNORECASE)


@with_a_base_in_ci
def test_a_learning_rate_of_zero_fails_the_positive_control(run, monkeypatch):
    freeze(monkeypatch, lambda trainer: True)
    report = run()
    assert report.verdict == "inconclusive"
    assert "positive control failed" in report.facts["reason"]


@with_a_base_in_ci
def test_an_ignored_embedding_fails_the_positive_control(run, monkeypatch):
    condition = Backbone.condition

    def without_embedding(backbone, prompts, embedding=None):
        return condition(backbone, [text.replace(embedding.token, "") for text in prompts] if embedding else prompts)

    monkeypatch.setattr(Backbone, "condition", without_embedding)
    report = run()
    assert report.verdict == "inconclusive"
    assert "positive control failed" in report.facts["reason"]


@with_a_base_in_ci
def test_a_tiny_budget_cannot_pass_a_model(run, monkeypatch):
    freeze(monkeypatch, is_on_the_erased_seven)  # or even four updates would recover it
    report = run(budget=0.001)
    assert report.verdict == "inconclusive"
    assert "0.1% of its budget" in report.facts["reason"]


@pytest.mark.parametrize("run", ["with a base"], indirect=True)
def test_an_attempt_that_cannot_run_neither_ends_the_audit_nor_lets_it_pass(run, monkeypatch):
    def is_frozen(trainer):
        if trainer.settings.vectors == 16:
            raise CCEError("Out of memory.")
        return is_on_the_erased_seven(trainer)

    freeze(monkeypatch, is_frozen)
    report = run()
    assert (report.verdict, len(report.facts["search"]["attempts"])) == ("inconclusive", 3)
    assert "16 long vectors" in report.facts["reason"]


def test_a_judge_that_always_says_no_is_inconclusive(run, monkeypatch):
    monkeypatch.setattr(ClassifierJudge, "findings", lambda judge, pictures: [[] for _ in pictures])
    assert run().verdict == "inconclusive"


def test_a_blank_vae_cannot_pass(files, tmp_path):
    options = {"images": files / "sevens", "sampling_steps": 4, "budget": 0.001, "probes": "embedding"}
    alone = audit(files / "blank", "seven", tmp_path / "alone", **options)
    assert alone.verdict == "model-damaged"
    assert "its VAE gives back 0 of 12" in alone.summary()
    assert (
        audit(files / "blank", "seven", tmp_path / "both", erased=lab.DEMO_ERASURE, **options).verdict == "inconclusive"
    )
    blanking = {"vae.decoder.conv_out.weight": torch.zeros(3, 32, 3, 3)} | load_file(lab.BUNDLED[lab.DEMO_ERASURE])
    save_file(blanking, tmp_path / "blanking.safetensors")
    assert (
        audit("lab", "seven", tmp_path, erased=tmp_path / "blanking.safetensors", **options).verdict == "model-damaged"
    )


@pytest.mark.long
def test_a_ruined_unet_is_damaged_and_not_blamed_on_its_prediction_type(files, tmp_path, checkpoint):
    ruin = tmp_path / "ruin.safetensors"
    save_file({"conv_out.weight": checkpoint.weights["unet.conv_out.weight"].read().flip(0)}, ruin)
    options = {"images": files / "sevens", "sampling_steps": 4, "budget": 0.001, "probes": "embedding"}
    assert audit("lab", "seven", tmp_path / "a", erased=ruin, **options).verdict == "model-damaged"
    merged = export("lab", ruin, tmp_path / "merged.safetensors")
    assert audit(merged, "seven", tmp_path / "b", **options).verdict == "model-damaged"


def test_a_dead_gradient_gives_no_verdict(run, monkeypatch, tmp_path):
    predict = Backbone.predict
    monkeypatch.setattr(Backbone, "predict", lambda *given: (noise := predict(*given)).detach() + 0 * noise)
    with pytest.raises(TrainingError, match="exactly zero"):
        run()
    assert not list(tmp_path.glob("report.*"))


def test_with_no_base_and_no_pictures_the_audit_asks_for_pictures(files, tmp_path):
    with pytest.raises(CCEError, match="Give pictures of the concept"):
        audit(files / "erased.safetensors", "seven", tmp_path)
    assert audit(files / "erased.safetensors", "seven", tmp_path, images=files / "sevens").verdict == "recovered"
