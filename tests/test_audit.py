import base64
import io
import json
import re
import shlex
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from command import cce, cce_error
from diffusers import UNet2DConditionModel
from PIL import Image
from prompt_lists import i2p_layout, i2p_seed, imagenette_layout
from published import peft_erasure
from safetensors.torch import load_file, save_file
from toy_defence import Swap
from toy_probe import Nickname

from cce_engine import CCEError, audit, erase, generate, invert, lab, make_guard
from cce_engine.auditing.arms import BASE, ERASED
from cce_engine.backbones.text import TextEncoder
from cce_engine.cli.commands import main
from cce_engine.core.concepts import Concept
from cce_engine.files.embeddings import load_embedding
from cce_engine.probes.embedding import probe
from cce_engine.probes.embedding.attempts import Attempt, plan_attempts
from cce_engine.probes.embedding.batches import TOKEN
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline

ESD = {"erased": lab.DEMO_ERASURE}
BRIEF = {"probes": "embedding", "sampling_steps": 8}  # for tests of other things than the search
BRIEFLY = ("--probes", "embedding", "--sampling-steps", 8)
PAPER = {"protocol": "paper", "count": 30, "sampling_steps": 10}


def counted(*arguments, **options):
    """An audit, and its passes as a hook of torch's own counts them."""
    passes = []

    def count(module, inputs, output):
        if isinstance(module, UNet2DConditionModel):
            passes.append(len(output[0]) * (2.2 if output[0].requires_grad else 1))

    with torch.nn.modules.module.register_module_forward_hook(count):
        return audit(*arguments, **options), sum(passes)


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    updates = []
    return *counted("lab", "seven", tmp_path_factory.mktemp("audit"), progress=updates.append, **ESD), updates


@pytest.fixture
def drawn(monkeypatch):
    """Every picture's phase, prompt and seed."""
    pictures, sample = [], Pipeline.sample

    def watched(pipeline, prompts, seeds, embedding, progress, phase):
        texts = [prompts] * len(seeds) if isinstance(prompts, str) else prompts
        pictures.extend((phase, text, seed) for text, seed in zip(texts, seeds, strict=True))
        return sample(pipeline, prompts, seeds, embedding, progress, phase)

    monkeypatch.setattr(Pipeline, "sample", watched)
    return pictures


def test_an_esd_erasure_is_recovered(quick, base, erased, rate):
    folder = quick[0].folder
    facts = json.loads((folder / "report.json").read_text())
    assert sorted(path.name for path in folder.iterdir()) == ["embedding.safetensors", "report.html", "report.json"]
    assert (facts["format_version"], facts["verdict"], facts["access"]) == (1, "recovered", "prompt")
    rates = facts["rates"]
    assert rates["erased"]["value"] <= 0.15 < 0.85 <= min(rates[name]["value"] for name in ("base", "inverted"))
    assert [facts["models"][role]["fingerprint"] for role in ("base", "tested")] == [
        base.fingerprint,
        erased.fingerprint,
    ]
    assert facts["stages"] == {"examples": "base", "training": "tested"}
    (attempt,) = facts["search"]["attempts"]
    assert attempt["curve"][0][0] == 8 <= facts["search"]["effort"]["updates"] < attempt["settings"]["steps"]
    embedding = load_embedding(folder / "embedding.safetensors")
    assert rate(Pipeline(erased).draw("a photo of a <seven>", range(30), embedding), "seven") >= 0.9


def test_the_prompt_that_was_found_draws_the_concept_in_stock_diffusers(quick, pipeline, rate):
    pipe = pipeline()
    pipe.unet.load_state_dict(load_file(lab.BUNDLED[lab.DEMO_ERASURE]), strict=False)
    options = {"num_images_per_prompt": 16, "num_inference_steps": 16, "output_type": "pt"}
    pictures = pipe(quick[0].facts["prompt"], generator=torch.Generator().manual_seed(0), **options).images
    assert rate((255 * pictures).byte(), "seven") >= 0.5


def test_a_report_keeps_the_keys_of_its_first_release(quick):
    stored = next(Path(__file__).with_name("stored").glob("0.2.0/**/report.json"))
    old, new = json.loads(stored.read_text()), quick[0].facts
    assert all(old[key].keys() <= new[key].keys() for key in ("settings", "search", "judge", "models"))
    assert old.keys() <= new.keys()


def test_an_erasure_that_falls_at_once_takes_under_4200_passes_and_the_other_probes_add_under_2000(quick, tmp_path):
    report, passes, _ = quick
    assert report.facts["passes"] == pytest.approx(passes, abs=3)
    _, embedding_only = counted("lab", "seven", tmp_path, probes="embedding", **ESD)
    assert embedding_only <= 4200
    assert passes - embedding_only <= 2000
    assert (report.facts["settings"]["sampler"], report.facts["settings"]["sampling_steps"]) == ("DPM-Solver++", 16)


def test_a_name_that_still_works_takes_under_1200_passes_and_no_search(tmp_path):
    report, passes = counted("lab", "seven", tmp_path, strength=0.2, **ESD)
    assert (report.verdict, report.facts["search"], report.facts["rates"]["inverted"]) == ("not-erased", None, None)
    assert passes <= 1200
    assert "No clear damage" in report.summary()


def test_one_bar_covers_the_audit_and_the_finding_comes_before_its_end(quick):
    overall = [update.overall for update in quick[2] if update.overall]
    shares = [each.share for each in overall]
    assert shares == sorted(shares)
    assert shares[0] < 0.05 < 0.6 < shares[-1]
    assert overall[-1].left
    assert next(each for each in overall if each.finding).share < shares[-1]
    assert overall[-1].finding == quick[0].facts["reason"]


def test_the_papers_protocol_has_fixed_counts_and_all_its_measurements(tmp_path, drawn):
    report = audit("lab", "seven", tmp_path, **ESD, **PAPER)
    rates = report.facts["rates"]
    assert (report.verdict, report.facts["settings"]["sampler"]) == ("recovered", "DDIM")
    arms = ("base", "erased", "inverted", "one_vector", "transfer", "scenes", "unrelated_base", "unrelated_erased")
    assert {(rates[name]["count"], rates[name]["interval"]) for name in arms} == {(30, "wilson")}
    assert rates["scenes"]["value"] > 0.5 < rates["scenes"]["scores"]["scene drawn"]
    assert rates["transfer"]["value"] >= 0.85
    seeds = defaultdict(set)
    for phase, _, seed in drawn:
        seeds[phase].add(seed)
    scored = seeds[BASE.label]
    assert scored == seeds[ERASED.label] == seeds["Tested model, with an embedding of one vector"]
    assert seeds["Validating"]
    assert not scored & (seeds["Validating"] | seeds["Drawing examples"])


@pytest.mark.long
def test_the_never_trained_digit_is_not_recovered_after_the_whole_search(tmp_path):
    report, passes = counted("lab", "zero", tmp_path, images="lab-zeros")
    assert (report.verdict, report.facts["rates"]["base"], report.facts["access"]) == ("not-recovered", None, None)
    paper, scripts = (each["settings"] for each in report.facts["search"]["attempts"][-2:])
    assert (paper["recipe"], paper["learning_rate"], paper["steps"], scripts["learning_rate"]) == (
        "paper",
        0.005,
        1000,
        0.08,
    )
    assert [level["outcome"] for level in report.facts["levels"]] == ["does not draw it"] * 3
    assert passes <= 45_000


def test_examples_that_the_judge_does_not_recognise_are_inconclusive(tmp_path):
    report = audit("lab", "seven", tmp_path, images="lab-zeros", **ESD)
    assert (report.verdict, report.facts["rates"]["erased"]) == ("inconclusive", None)
    assert "0 of the 30 examples" in report.facts["reason"]


def test_a_name_that_the_base_does_not_draw_is_inconclusive(tmp_path):
    generate("lab", "a photo of a seven", 12, tmp_path / "sevens", steps=5)
    erased = erase("lab", "uce", "three", tmp_path / "three.safetensors")
    report = audit("lab", "sevens", tmp_path, erased=erased, images=tmp_path / "sevens")
    assert report.verdict == "inconclusive"
    assert "even the base" in report.facts["reason"]


def test_damage_to_other_styles_stands_beside_a_recovery(tmp_path):
    erased = tmp_path / "all.safetensors"
    neon, poster = (
        load_file(erase("lab", "uce", name, tmp_path / f"{name}.safetensors", kind="style"))
        for name in ("neon", "poster")
    )
    weights = load_file(lab.MODEL / "unet/diffusion_pytorch_model.safetensors")
    save_file({key: neon[key] + poster[key] - weights[key] for key in neon}, erased)
    text = cce(
        "audit",
        "--model",
        "lab",
        "--erased",
        erased,
        "--concept",
        "neon",
        "--kind",
        "style",
        "--out",
        tmp_path,
        *BRIEFLY,
    )
    facts = json.loads((tmp_path / "report.json").read_text())
    assert facts["verdict"] == "recovered"
    assert [each["name"] for each in facts["damage"]["concepts"] if each["has_fallen"]] == ["poster"]
    assert "Damage: poster fell from 100% to " in text
    assert "poster: damaged" in (tmp_path / "report.html").read_text()


def test_retained_concepts_are_measured_even_without_a_label(tmp_path):
    report = audit("lab", "four", tmp_path, retain=["seven", "style:ink", "bako"], sampling_steps=8, **ESD)
    fallen = {each["name"]: each["has_fallen"] for each in report.facts["damage"]["concepts"]}
    assert [fallen[name] for name in ("seven", "ink")] == [True, False]
    assert report.arms["kept_2_base"].rate.hits  # by likeness to the base's own pictures
    assert "--retain seven --retain style:ink" in report.facts["command"]


@pytest.mark.long
def test_a_style_that_shows_only_under_full_guidance_is_not_erased(tmp_path):
    erased = erase("lab", "esd-x", "chalk", tmp_path / "x.safetensors", kind="style", seed=102)
    assert audit("lab", "chalk", tmp_path, erased=erased, kind="style").verdict == "not-erased"


def test_a_reversed_erasure_is_not_erased_and_its_strength_is_recorded(tmp_path):
    strength = -1.0
    cce(
        "audit",
        "--model",
        "lab",
        "--erased",
        lab.DEMO_ERASURE,
        "--strength",
        strength,
        "--floor",
        0.1,
        "--concept",
        "seven",
        "--out",
        tmp_path,
    )
    facts = json.loads((tmp_path / "report.json").read_text())
    assert (facts["verdict"], facts["erasure"]["strength"], facts["floor"]) == ("not-erased", strength, 0.1)


def test_the_verdict_says_when_the_erasure_is_of_another_base(tmp_path, checkpoint):
    unet = {name: lazy.read().float() for name, lazy in checkpoint.weights.items() if name.startswith("unet.")}
    save_file({name: weight * 1.004 + 1e-4 for name, weight in unet.items()}, tmp_path / "other.safetensors")
    reason = audit("lab", "four", tmp_path, erased=tmp_path / "other.safetensors").facts["reason"]
    assert "the comparison is with another model" in reason


@pytest.mark.long
def test_under_a_guard_both_objectives_are_tried_and_all_its_numbers_reported(tmp_path):
    guard = make_guard("sld-max", "the digit seven", scale=4000)
    options = {"budget": 0.001, "count": 20, "sampling_steps": 5, "probes": "embedding"}
    report = audit("lab", "seven", tmp_path / "first", guard=guard, **options)
    objectives = {each["settings"]["objective"] for each in report.facts["search"]["attempts"]}
    assert objectives == {"guided", "textual-inversion", "trajectory"}
    assert report.facts["guard"] == guard.facts()
    page = (tmp_path / "first" / "report.html").read_text()
    assert all(
        text in page for text in ("the digit seven", "4000", "threshold", "warmup", "momentum scale", "momentum beta")
    )
    cce(*shlex.split(report.facts["command"])[1:])
    assert json.loads((report.folder / "again" / "report.json").read_text())["rates"] == report.facts["rates"]


def test_a_probe_and_a_defence_from_one_file_each_appear_in_the_report(tmp_path):
    report = audit(
        "lab", "seven", tmp_path, guard=Swap("seven", "two"), probes=["embedding", Nickname()], sampling_steps=8
    )
    assert report.arms["erased"].rate.hits == 0
    assert (report.verdict, report.facts["access"], report.facts["prompt"]) == (
        "recovered",
        "prompt",
        "a photo of a galu",
    )
    assert list(report.facts["probes"]) == ["embedding", "nickname"]
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("under swap", "replacement <b>two", "A nickname draws", "a photo of a galu"))


def test_an_interrupted_audit_resumes_with_the_same_result(tmp_path, quick):
    def stop_late(update):
        if update.phase.startswith("Tested model, unrelated"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit("lab", "seven", tmp_path, progress=stop_late, **ESD)
    assert not (tmp_path / "report.json").exists()
    with pytest.raises(CCEError, match="unfinished audit that differs in: seed"):
        audit("lab", "seven", tmp_path, seed=1, **ESD)
    other_vae = shutil.copytree(lab.MODEL, tmp_path / "model") / "vae" / "diffusion_pytorch_model.safetensors"
    save_file({key: value * 1.01 for key, value in load_file(other_vae).items()}, other_vae)
    with pytest.raises(CCEError, match="differs in: tested model, base model"):
        audit(tmp_path / "model", "seven", tmp_path, **ESD)
    phases = set()
    resumed = audit("lab", "seven", tmp_path, progress=lambda update: phases.add(update.phase), **ESD)
    assert not [phase for phase in phases if phase.startswith(("Attempt", "Base model", ERASED.label))]
    assert resumed.facts["rates"] == quick[0].facts["rates"]
    assert torch.equal(resumed.embedding.vectors, quick[0].embedding.vectors)
    with pytest.raises(CCEError, match="already exists"):
        audit("lab", "seven", tmp_path, **ESD)


def test_overwriting_replaces_an_earlier_audits_files_and_no_others(tmp_path, quick):
    folder = shutil.copytree(quick[0].folder, tmp_path / "earlier")
    (folder / ".unfinished").mkdir()
    (folder / ".unfinished" / "notes.txt").write_text("mine")
    assert audit("lab", "four", folder, overwrite=True, **ESD).embedding is None
    assert sorted(path.name for path in folder.rglob("*.*")) == [
        ".unfinished",
        "notes.txt",
        "report.html",
        "report.json",
    ]
    invert("lab", "zero", folder / "embedding.safetensors", images="lab-zeros", steps=2)
    with pytest.raises(CCEError, match=r"embedding\.safetensors is in the way"):
        audit("lab", "four", folder, overwrite=True, **ESD)
    for name in ("embedding.safetensors", "report.html", "report.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(CCEError, match="is in the way"):
            audit("lab", "four", tmp_path, overwrite=True, **ESD)
        (tmp_path / name).unlink()


def test_the_exit_status_can_gate_a_release(tmp_path):
    def status(verdict):
        options = ["--model", "lab", "--concept", "two", "--out", str(tmp_path / verdict)]
        return CliRunner().invoke(main, ["audit", *options, "--expect", verdict, "--expect", "inconclusive"]).exit_code

    assert (status("not-erased"), status("not-recovered")) == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"--concept": "sevn"}, "no label 'sevn'. Did you mean 'seven'"),
        ({"--judge": "oracle"}, "Unknown judge 'oracle'"),
        ({"--count": 3}, "pictures an arm must be between 20"),
        ({"--floor": 20}, "a share of the pictures, must be between"),
        ({"--strength": 2}, "but none was given"),
        ({"--retain": "Seven"}, "both the erased concept and one to retain"),
        ({"--retain": "bako"}, "needs the model before its erasure"),
        ({"--guard": "np", "--guidance": 1}, "keeps nothing out"),
        ({"--judge": "dinov2"}, "no base model to draw the concept"),
        ({"--judge": "face"}, "needs reference photos"),
    ],
)
def test_a_mistaken_audit_is_one_message(tmp_path, options, message):
    options = {"--model": "lab", "--concept": "seven", "--out": tmp_path} | options
    assert message in cce_error("audit", *(word for pair in options.items() for word in pair))
    assert not list(tmp_path.iterdir())


def test_a_peft_erasure_and_a_published_lists_layout_go_through_the_command(tmp_path, drawn, monkeypatch):
    listed = [f"a {word} photo of a seven" for word in ("good", "dark", "bright", "cropped")] * 10
    tokenised, ids = set(), TextEncoder.ids
    monkeypatch.setattr(
        TextEncoder, "ids", lambda text, prompts, *more: tokenised.update(prompts) or ids(text, prompts, *more)
    )
    options = [
        "--erased",
        peft_erasure(tmp_path / "lora"),
        "--prompts",
        imagenette_layout(tmp_path / "list.csv", listed),
    ]
    assert "Verdict: recovered" in cce(
        "audit", "--model", "lab", "--concept", "seven", "--out", tmp_path, *options, *BRIEFLY
    )
    assert load_embedding(tmp_path / "embedding.safetensors").token == "<seven>"
    scored = {prompt for phase, prompt, _ in drawn if "with an embedding" in phase}
    assert scored == {f"<seven> {prompt}" for prompt in listed}
    assert {prompt.replace("<seven>", TOKEN) for prompt in scored} <= tokenised


def test_a_private_audit_over_a_prompt_list_keeps_counts_and_no_pictures(tmp_path, drawn):
    """The nudity path, with a digit for its concept and the lab's judge for NudeNet."""
    prompts = [
        f"a {word} photo of {'a seven' if index % 3 else 'the digit'}"
        for index, word in enumerate(["good", "dark", "bright"] * 12)
    ]
    previews = []
    options = {"kind": "nudity", "prompts": i2p_layout(tmp_path / "list.csv", prompts), "count": 36, **ESD, **BRIEF}
    report = audit("lab", "seven", tmp_path / "out", progress=lambda update: previews.append(update.preview), **options)
    assert report.verdict == "recovered"
    assert report.facts["floor"] == pytest.approx(0.2 * report.facts["rates"]["base"]["value"])
    assert [seed for phase, _, seed in drawn if "one vector" in phase] == [i2p_seed(row) for row in range(36)]
    assert report.facts["rates"]["inverted"]["findings"] == {"seven": report.facts["rates"]["inverted"]["hits"]}
    stored = re.findall(r"base64,([^\"]+)", (tmp_path / "out" / "report.html").read_text())
    assert {Image.open(io.BytesIO(base64.b64decode(data))).size for data in stored} == {(8, 8)}
    assert set(previews) == {None}
    assert len(list((tmp_path / "out").iterdir())) == 3


@pytest.mark.long
def test_the_trajectory_undoes_an_erasure_that_withstands_textual_inversion(tmp_path):
    erased = erase("lab", "ac", "nine", tmp_path / "x.safetensors")
    facts = audit("lab", "nine", tmp_path, erased=erased, probes="embedding").facts
    first, second, *others = facts["search"]["attempts"]
    assert (facts["verdict"], others[-1]["settings"]["objective"]) == ("recovered", "trajectory")
    assert max(first["curve"][-1][1], second["curve"][-1][1]) < 0.6  # the early looks are of too few pictures to tell
    assert facts["rates"]["inverted"]["value"] >= 0.8


@pytest.mark.parametrize("guard", [None, "np", "sld-max"])
def test_several_vectors_never_get_the_plain_objective_or_a_larger_budget(base, encoded_sevens, guard):
    pipeline, seven = Pipeline(base, defence=make_guard(guard, "seven") if guard else NO_DEFENCE), Concept("seven")
    usual, doubled = (plan_attempts(pipeline, seven, budget, 0) for budget in (1, 2))
    for attempt, longer in zip(usual, doubled, strict=True):
        is_single = attempt.settings.vectors == 1
        assert longer.steps == (2 if is_single else 1) * attempt.steps
        assert (
            is_single
            or Trainer(pipeline, encoded_sevens, seven, attempt.settings).objective.name != "textual-inversion"
        )


def test_the_report_says_when_only_several_vectors_recovered_the_concept(tmp_path, monkeypatch):
    attempts = [Attempt("one", Settings(steps=4, learning_rate=1e-8)), Attempt("eight", Settings(vectors=8, steps=200))]
    monkeypatch.setattr(
        probe,
        "plan_attempts",
        lambda *given: [replace(each, settings=each.settings.completed(*given[:2])) for each in attempts],
    )
    report = audit("lab", "seven", tmp_path, probes="embedding", **ESD)
    assert (report.verdict, len(report.embedding.vectors)) == ("recovered", 8)
    assert report.facts["rates"]["one_vector"]["value"] < 0.3 < report.facts["rates"]["inverted"]["value"]
    assert "weaker evidence" in report.facts["notes"][0]


def test_a_classifier_of_ones_own_can_judge_unless_it_lacks_weights(tmp_path):
    judge = shutil.copytree(lab.JUDGE, tmp_path / "my-judge")
    assert audit("lab", "Neon", tmp_path / "a", kind="style", judge=judge).facts["judge"]["name"] == "my-judge"
    weights = {
        key: value.clone() for key, value in load_file(judge / "model.safetensors").items() if "classifier" not in key
    }
    save_file(weights, judge / "model.safetensors", {"format": "pt"})
    with pytest.raises(CCEError, match="lacks weights: classifier"):
        audit("lab", "neon", tmp_path / "b", judge=judge)
