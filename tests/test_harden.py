"""Hardening, cut to a few updates. `python -m benchmarks.hardening` measures it at its full size."""

import base64
import io
import json
import re
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from backbones import draw
from command import cce, cce_error
from PIL import Image
from published import TABLE
from safetensors.torch import load_file, save_file

from cce_engine import CCEError, export, harden, lab
from cce_engine.api.audit import run_audit
from cce_engine.api.harden import hardened_erasure
from cce_engine.auditing.hardening.eraser import OVERSHOOT, ReplayEraser, frozen_student, redirected
from cce_engine.auditing.plan import Plan
from cce_engine.backbones.backbone import Backbone
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.erasers.job import Job
from cce_engine.files.embeddings import Embedding
from cce_engine.files.pictures import to_pil
from cce_engine.lab.settings import ERASERS
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.weights.erasures import read_erasure
from cce_engine.weights.fingerprint import fingerprint_of

SEVEN = Concept("seven")
SHORT = {"budget": 0.02, "rounds": 2}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module", autouse=True)
def few_pictures():
    with (
        patch.dict(ERASERS, harden=replace(ERASERS["harden"], sampling_steps=4, learning_rate=1e-5)),
        patch.multiple("cce_engine.auditing.hardening.search", PICTURES=4, GLANCE=1),
        patch("cce_engine.api.harden.Plan", partial(Plan, sampling_steps=6)),
    ):
        yield


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, checkpoint, sevens):
    """Sixteen examples, and an erasure that also edits the text encoder."""
    folder = tmp_path_factory.mktemp("inputs")
    for index, picture in enumerate(sevens.pictures[:16]):
        to_pil(picture).save(folder / f"{index:02}.png")
    table = checkpoint.weights[TABLE].read().float().clone()
    table[0] += 0.25
    erased = tmp_path_factory.mktemp("start") / "start.safetensors"
    save_file(load_file(lab.BUNDLED[lab.DEMO_ERASURE]) | {TABLE: table}, erased)
    return {"images": folder, "erased": erased}


@pytest.fixture(scope="module")
def run(tmp_path_factory, inputs):
    """A private concept, killed in its second round and in its last audit. It logs what each stage has used."""
    out, updates = tmp_path_factory.mktemp("hardened") / "x.safetensors", []
    used, kills = {"rounds": set(), "audits": set()}, ["Round 2", "Audit of the model after"]

    def progress(update):
        updates.append(update)
        if kills and update.phase.startswith(kills[0]):
            kills.pop(0)
            raise Killed

    def logged(owner, name, describe):
        original = getattr(owner, name)

        def wrapper(*given):
            used["audits" if auditing.called else "rounds"].update(describe(*given))
            return original(*given)

        return patch.object(owner, name, wrapper)

    def describe_training(_, pipeline, dataset, concept, settings):
        examples = [("example", round(mean.sum().item(), 3)) for mean in dataset.means]
        return [*examples, ("start", settings.completed(pipeline, concept).start or settings.seed)]

    def attempt():
        return harden("lab", "seven", out, kind="nudity", progress=progress, **inputs, **SHORT)

    with (
        patch("cce_engine.api.harden.run_audit", wraps=run_audit) as auditing,
        logged(Backbone, "starting_noise", lambda _, seeds: [("seed", seed) for seed in seeds if seed > 1]),
        logged(Trainer, "__init__", describe_training),
    ):
        left = []
        while kills:
            with pytest.raises(Killed):
                attempt()
            left.append({path.name for path in out.parent.rglob("*.safetensors")})
        return {"hardened": attempt(), "updates": updates, "used": used, "left": left}


def test_the_target_overshoots_the_nearest_kept_latent(base):
    job = Job(base, SEVEN, (), ERASERS["harden"], 0, silent)
    kept = torch.randn(5, 4, 4, 4, generator=job.generator)
    unwanted = kept[[3, 1]] + 0.1
    targets = redirected(job, unwanted, torch.tensor([0.05, 0.1]), kept, torch.zeros(2))
    signal, spread = base.process.scales(targets.t)
    assert torch.allclose((targets.noisy - spread * targets.noise) / signal, kept[[3, 1]] - 0.1 * OVERSHOOT, atol=1e-4)


def test_the_eraser_closes_the_name_and_spares_what_it_replays(base, encoded_sevens, rate):
    settings, others = (
        replace(ERASERS["harden"], steps=50, sampling_steps=8, learning_rate=5e-4),
        ("one", "two", "five", "six"),
    )
    job, prompts = Job(base, SEVEN, ["a {}"], settings, 0, silent), [Concept(name).prompt() for name in others * 4]
    student, learned = (
        frozen_student(base, {}, settings),
        Embedding("<x>", base.text.words(base.text.plain_ids("seven"))),
    )
    eraser = ReplayEraser(job, job.draw_latents(prompts, len(prompts), "kept"), prompts)
    eraser.erase(job, student, [SEVEN.prompt(), learned], encoded_sevens.means)
    assert rate(draw(student.backbone, SEVEN.prompt(), range(8), steps=8), "seven") <= 0.25
    pictures = draw(student.backbone, prompts, range(16), steps=8)
    assert sum(rate(pictures[index::4], name) for index, name in enumerate(others)) >= 0.8 * len(others)


def test_a_killed_run_resumes_and_gives_the_same_erasure(run, inputs, tmp_path):
    assert run["left"][0] == {"round-1.safetensors"}
    assert run["left"][1] == {"round-2.safetensors", "embedding.safetensors"}  # the first audit's
    ends = [
        update.phase for update in run["updates"] if update.phase.endswith("Erasing") and update.done == update.total
    ]
    assert len(ends) == len(set(ends)) == 2
    whole = hardened_erasure("lab", "seven", tmp_path / "x.safetensors", kind="nudity", **inputs, **SHORT)
    assert list(tmp_path.iterdir()) == [whole]
    resumed, unbroken = load_file(run["hardened"].path), load_file(whole)
    assert resumed.keys() == unbroken.keys()
    assert all(torch.equal(tensor, unbroken[name]) for name, tensor in resumed.items())


def test_the_audits_are_whole_and_share_nothing_with_the_rounds(run):
    rounds, audits = run["used"].values()
    assert {kind for kind, _ in rounds} == {kind for kind, _ in audits} == {"example", "seed", "start"}
    assert not rounds & audits
    settings = run["hardened"].after.facts["settings"]
    assert (settings["budget"], settings["count"], len(settings["probes"])) == (1, None, 3)


def test_the_file_is_the_audited_model_and_holds_the_first_erasure(run, inputs, checkpoint, tmp_path):
    path = run["hardened"].path
    erasure = read_erasure(path, checkpoint)
    assert erasure.facts()["is_from_this_base"]
    assert "another model" not in run["hardened"].after.facts["reason"]
    assert torch.equal(erasure.weights[TABLE].read(), load_file(inputs["erased"])[TABLE])
    audited = run["hardened"].after.facts["models"]["tested"]["fingerprint"]
    assert fingerprint_of(erasure.applied_to(checkpoint)) == audited
    assert export("lab", path, tmp_path / "merged.safetensors").exists()


def test_a_concept_that_returns_is_reported_and_a_private_one_leaves_no_picture_or_prompt(run):
    hardened = run["hardened"]
    page, facts = ((hardened.folder / name).read_text() for name in ("report.html", "report.json"))
    assert hardened.verdict == json.loads(facts)["after"]["verdict"] == "recovered"
    for text in (page, hardened.summary()):
        assert "The concept still returns" in text
        assert "Hardening took 2 rounds" in text
    assert {path.name for path in hardened.folder.iterdir()} == {"before", "after", "report.html", "report.json"}
    stored = re.findall(r"base64,([^\"]+)", page)
    assert {Image.open(io.BytesIO(base64.b64decode(data))).size for data in stored} == {(8, 8)}
    assert all(update.preview is None for update in run["updates"])
    assert "a photo of" not in page + facts + hardened.summary()


def test_an_earlier_report_and_a_strangers_files_are_not_replaced(run, tmp_path):
    (tmp_path / "x-hardening" / "before").mkdir(parents=True)
    with pytest.raises(CCEError, match="before is in the way"):
        harden("lab", "seven", tmp_path / "x.safetensors")
    (tmp_path / "y-hardening").symlink_to(run["hardened"].folder)
    with pytest.raises(CCEError, match=r"report\.json already exists"):
        harden("lab", "seven", tmp_path / "y.safetensors")


def test_what_hardening_cannot_do_is_refused_by_name(tmp_path, sevens):
    out, receler = tmp_path / "x.safetensors", tmp_path / "receler.safetensors"
    save_file({f"mid_block.attentions.0.{name}.weight": torch.ones(2, 2) for name in ("down", "up")}, receler)
    to_pil(sevens.pictures[0]).save(tmp_path / "0.png")
    for options, message in (
        (("--concept", "seven", "--erased", receler), "Receler"),
        (("--concept", "<seven>"), "<seven> names an embedding"),
        (("--concept", "seven", "--rounds", 0), "number of rounds"),
        (("--concept", "seven", "--images", tmp_path), "needs 8 or more, not 1"),
        (("--concept", "seven", "--images", lab.ZEROS), "judge sees the concept in only 0 of 15 examples"),
    ):
        assert message in cce_error("harden", "--model", "lab", "--out", out, *options)
    with pytest.raises(CCEError, match="guard sld-max acts while sampling"):
        harden("lab", "seven", out, guard="sld-max")
    assert not out.exists()


def test_the_command_prints_the_verdict_and_both_outputs(run):
    hardened = run["hardened"]
    with patch("cce_engine.api.harden.Hardening.run", return_value=hardened):
        said = cce("harden", "--model", "lab", "--concept", "seven", "--out", hardened.path, "--overwrite")
    assert all(str(each) in said for each in ("Verdict: recovered", hardened.path, hardened.folder / "report.html"))
