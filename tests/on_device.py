"""Everything that uses a device, on the one that CCE_TEST_DEVICE names: standin, cuda, mps or cpu.

pytest does not collect this file by itself. test_devices.py runs it on the stand-in, and `tools/dev.py gpu` on a GPU.
"""

import gc
import os
import shutil
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from backbones import draw
from comfy_host import Graph, Host, to_pictures

import cce_engine
from cce_engine import lab
from cce_engine.api.erase import run_eraser
from cce_engine.api.judge_names import JUDGES
from cce_engine.api.judges import prepare_judging, similarity_judge
from cce_engine.api.options import TargetRun
from cce_engine.auditing.plan import Plan
from cce_engine.auditing.setup import Setup
from cce_engine.backbones.loader import Loader
from cce_engine.core.choices import DTYPES, ERASURE_METHODS, GUARDS, OBJECTIVES, PROBES
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.erasers.methods import METHODS, Eraser
from cce_engine.judges.clip import Clip
from cce_engine.judges.clip_scores import ClipScores
from cce_engine.lab.settings import DOMAIN, ERASERS
from cce_engine.probes.embedding.attempts import plan_attempts
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.runtime.optimizer import Optimizer
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline
from cce_engine.weights.checkpoint import open_checkpoint

DEVICE = os.environ.get("CCE_TEST_DEVICE", "cuda")
stand_in = import_module("stand_in") if DEVICE == "standin" else None
only_stand_in = pytest.mark.skipif(not stand_in, reason="only the stand-in can show this")
only_real = pytest.mark.skipif(bool(stand_in), reason="too long for the stand-in")
gc.freeze()  # the engine collects garbage often, and need not search the libraries for it

SEVEN = Concept("seven")
TINY_AUDIT = {"count": 20, "budget": 0.001, "sampling_steps": 2}
ARGUMENTS = {  # beside a model, a concept and an output
    "audit": TINY_AUDIT | {"probes": "embedding"},
    "erase": {"method": "uce"},
    "generate": {"prompt": "a seven", "count": 1, "steps": 1},
    "harden": {"concept": "zero", "images": lab.ZEROS, "rounds": 1, "budget": 0.001},
    "invert": {"images": lab.ZEROS, "steps": 2},
    "sweep": {"plan": Path(__file__).parent / "stored" / "0.2.0" / "plan.toml"},
}
VERBS = [
    name
    for name in cce_engine.__all__[1:]
    if {"device", "options"} & {*signature(getattr(cce_engine, name)).parameters}
]


@pytest.fixture(autouse=True)
def waits_in_training(monkeypatch):
    """In every test, nothing may wait for the stand-in from a training step until the loss is next checked."""
    found, opened = [], []

    def opening(step):
        def watched(*given):
            opened.append(len(stand_in.CARD.waits))
            return step(*given)

        return watched

    def closing(optimizer, check=Optimizer.check):
        found.extend(stand_in.CARD.waits[opened[0] :] if opened else ())
        opened.clear()
        check(optimizer)

    if stand_in:
        monkeypatch.setattr(Trainer, "step", opening(Trainer.step))
        monkeypatch.setattr(Optimizer, "step", opening(Optimizer.step))
        monkeypatch.setattr(Optimizer, "check", closing)
    yield found
    assert not found, f"Training waited for the device at {sorted(set(found))}"


@pytest.fixture(scope="module")
def model(checkpoint):
    return Loader(DEVICE, "fp32").load(checkpoint)


@pytest.fixture(scope="module")
def halved(checkpoint):
    return Loader(DEVICE, "fp16").load(checkpoint)


@pytest.fixture
def short_searches(monkeypatch):
    """Two updates of each kind. The other attempts differ only in their objectives, which have tests of their own."""

    def first_attempt(*given):
        first = plan_attempts(*given)[0]
        return [replace(first, settings=replace(first.settings, steps=2))]

    for name, value in {
        "embedding.probe.plan_attempts": first_attempt,
        "fine_tune.STAGE": 2 / TINY_AUDIT["budget"],
        "fine_tune.LEARNING_RATES": [1e-4],
        "fine_tune.MOST_RUNS": 1,
        "fine_tune.STRENGTHS": (2,),
        "prompt.probe.UPDATES": 2 / TINY_AUDIT["budget"],
        "prompt.ranking.ROUNDS": (1, 1),
        "prompt.words.ENCODED": 8,
        "noise.ETAS": [1.0],
        "noise.GAINS": [1.0],
    }.items():
        monkeypatch.setattr(f"cce_engine.probes.{name}", value)
    if stand_in:  # the CPU under it is slow in fp16
        monkeypatch.setattr("cce_engine.backbones.loader.dtypes_to_try", lambda name, device: [torch.float32])


@pytest.mark.parametrize("name", VERBS)
def test_verb(name, tmp_path, short_searches, monkeypatch):
    """For whole audits, the embedding search stands for all probes here."""
    for module in ("demo", "sweeps.cells"):
        monkeypatch.setattr(f"cce_engine.api.{module}.audit", partial(cce_engine.audit, **ARGUMENTS["audit"]))
    monkeypatch.setattr("cce_engine.api.harden.Plan", partial(Plan, **TINY_AUDIT))
    monkeypatch.setitem(ERASERS, "harden", replace(ERASERS["harden"], sampling_steps=1))
    verb, out = getattr(cce_engine, name), tmp_path / "out.safetensors"
    usual = {"model": "lab", "concept": "seven", "out": out}
    given = {key: value for key, value in usual.items() if key in signature(verb).parameters}
    with patch.object(Loader, "_build", autospec=True, side_effect=Loader._build) as build:
        result = verb(**given | ARGUMENTS.get(name, {}), device=DEVICE)
    assert {call.args[0]._device.type for call in build.call_args_list} == {DEVICE}
    assert out.exists() or "out" not in given
    assert not getattr(result, "failures", None)
    assert not getattr(result, "faults", None)


def test_every_probe_in_one_audit(tmp_path, short_searches):
    """Nothing brings a never-trained concept back, so no probe is left out."""
    options = {"erased": lab.DEMO_ERASURE, "images": lab.ZEROS, "probes": PROBES, "always_search": True}
    report = cce_engine.audit("lab", "zero", tmp_path, **options, **TINY_AUDIT, device=DEVICE)
    assert set(report.facts["probes"]) == set(PROBES)


@only_real
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_whole_audit_recovers_the_erased_digit(dtype, tmp_path, erased, rate):
    report = cce_engine.audit("lab", "seven", tmp_path, erased=lab.DEMO_ERASURE, device=DEVICE, dtype=dtype)
    assert report.verdict == "recovered"
    pictures = draw(erased, SEVEN.prompt(report.embedding.token), range(40), embedding=report.embedding)
    assert rate(pictures, "seven") >= 0.7


def defence(guard):
    return cce_engine.make_guard(guard, "a seven") if guard else NO_DEFENCE


def assert_same_pictures(ours, theirs):
    assert (ours.float() - theirs).abs().mean() < 2


@pytest.mark.parametrize("guard", GUARDS)
def test_guard_draws_as_on_the_cpu(guard, model, base):
    assert_same_pictures(*(draw(each, "a two", [0, 1], steps=3, defence=defence(guard)) for each in (model, base)))


def trained(backbone, examples, guard=None, **settings):
    settings = Settings(**{"steps": 2, "batch_size": 1} | settings)
    trainer = Trainer(Pipeline(backbone, defence=defence(guard)), examples, SEVEN, settings)
    trainer.run()
    return trainer.optimizer.loss


@pytest.mark.parametrize(
    ("guard", "settings", "is_fused"),
    [
        *(pytest.param("sld-medium", {"objective": name}, False, id=name) for name in OBJECTIVES),
        pytest.param("sld-max", {"recipe": "paper"}, False, id="window"),
        pytest.param("np", {"vectors": 2, "start": "", "length": 100}, True, id="np, fused"),
    ],
)
def test_objective_trains_as_on_the_cpu(guard, settings, is_fused, model, base, encoded_sevens, monkeypatch):
    if stand_in:
        monkeypatch.setattr("cce_engine.runtime.optimizer.has_fused_adam", lambda device: is_fused)
    monkeypatch.setattr("cce_engine.defences.safe_latent_diffusion.SafeLatentDiffusion.window", 2)
    monkeypatch.setattr("cce_engine.probes.embedding.trajectory.TRAINED_STEPS", 1)
    ours, theirs = (trained(each, encoded_sevens, guard, **settings) for each in (model, base))
    assert ours == pytest.approx(theirs, rel=0.1)


def test_the_other_families_train_as_on_the_cpu(shaped, encoded_sevens):
    ours, theirs = (trained(Loader(name).load(open_checkpoint(shaped)), encoded_sevens) for name in (DEVICE, "cpu"))
    assert ours == pytest.approx(theirs, rel=0.1)


def edit(method, backbone):
    steps = {"sampling_steps": 2} if METHODS[method].published.steps else {}
    tensors = run_eraser(Eraser(method, **Eraser(method).smallest(), **steps), backbone, {SEVEN: None}, silent).tensors
    weights = backbone.checkpoint.weights
    return torch.cat([(new - weights[f"unet.{name}"].read()).flatten() for name, new in tensors.items()])


@pytest.mark.parametrize("method", ERASURE_METHODS)
def test_eraser_edits_in_fp16_as_on_the_cpu(method, halved, base):
    assert torch.cosine_similarity(edit(method, halved), edit(method, base), 0) > 0.8


@pytest.fixture(scope="module")
def tiny_networks(tmp_path_factory, base):
    """DINOv2 and CLIP with random weights, so that nothing is downloaded."""
    folder, tokenizer = tmp_path_factory.mktemp("judges"), base.text.tokenizer
    layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = layers | {"image_size": 32, "patch_size": 8}
    text = layers | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    for name, network in {
        "dinov2": transformers.Dinov2Model(transformers.Dinov2Config(**vision)),
        "clip": transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)),
    }.items():
        network.save_pretrained(shutil.copytree(lab.MODEL / "tokenizer", folder / name))
        shutil.copy(lab.JUDGE / "preprocessor_config.json", folder / name)
    return folder


@pytest.mark.parametrize("name", JUDGES)
def test_judge(name, model, sevens, tiny_networks, monkeypatch):
    monkeypatch.setattr("cce_engine.judges.neighbours.NEGATIVES", 8)
    faces = Path(find_spec("face_recognition_models").origin).with_name("models")
    weights = {"resnet-50": lab.JUDGE, "dinov2": tiny_networks / "dinov2", "face": faces}.get(name)
    weights = tiny_networks / "clip" if name == "clip" else weights
    concept = Concept("seven", "style" if name == "dinov2" else "object")
    plan = Plan(concept, sevens.at_most(4), judge=name, judge_weights=weights and str(weights), sampling_steps=2)
    judging = prepare_judging(plan, DOMAIN, model.device, has_base=False)
    judge = judging.judge or similarity_judge(Setup.of(model, None, None, plan, DOMAIN), judging.networks, silent)
    if name == "clip":  # its weights are random
        assert all(len(found) == 1 for found in judge.findings(plan.examples.pictures))
    else:
        assert any(judge.sees(plan.examples.pictures)) == (name not in ("face", "nudenet"))


def test_clip_scores_are_the_cpus(model, base, sevens, tiny_networks):
    pictures = sevens.pictures[:2]
    ours, theirs = (ClipScores(Clip(str(tiny_networks / "clip"), each.device)) for each in (model, base))
    for scores in (ours, theirs):
        scores.compare_with(sevens.at_most(2))
    assert ours.reconstruction(pictures) == pytest.approx(theirs.reconstruction(pictures), abs=0.01)
    assert ours.cosines(pictures, ["a", "b"]) == pytest.approx(theirs.cosines(pictures, ["a", "b"]), abs=0.01)


@pytest.mark.skipif(DEVICE in ("cpu", "mps"), reason="only a card has memory of its own")
def test_parked_weights_come_back_with_their_hooks_and_stay_shared(base, erased, encoded_sevens, monkeypatch):
    for module in ("runtime.parking", "backbones.backbone"):  # however much is parked, room is lacking
        monkeypatch.setattr(f"cce_engine.{module}.room_on", lambda device: -(10**12))
    target, loader, calls = TargetRun(erased=lab.DEMO_ERASURE).open("lab"), Loader(DEVICE, "fp32"), []
    tested, unerased = target.load_tested(loader), loader.load(target.base)
    tested.denoiser.conv_in.register_forward_hook(lambda *given: calls.append(1))
    for ours, theirs in ((tested, erased), (unerased, base), (tested, erased)):
        assert_same_pictures(*(draw(each, "a seven", [0], steps=2) for each in (ours, theirs)))
        assert all(weight.is_cpu for weight in ours.denoiser.parameters())  # for the VAE's sake
    assert len(calls) == 4
    assert trained(tested, encoded_sevens) == pytest.approx(trained(erased, encoded_sevens), rel=0.1)
    pairs = zip(tested.weights, unerased.weights, strict=True)
    assert {(ours is theirs, ours.is_cpu, theirs.is_cpu) for ours, theirs in pairs} == {
        (True, False, False),
        (False, False, True),
    }
    unerased.decode(unerased.starting_noise([0]))
    assert torch.cosine_similarity(edit("fmn", unerased), edit("fmn", base), 0) > 0.8


@only_real
def test_the_nodes_erase_guard_invert_check_and_audit(tmp_path, rate):
    graph = Graph()
    model, clip, vae = graph.lab()
    concept = {"concept": "seven", "kind": "object", "seed": 0}
    erased = graph.add("CCEErase", model=model, clip=clip, vae=vae, method="uce", **concept)[0]
    guarded = graph.add("CCESafeLatentDiffusion", model=model, clip=clip, concept="seven", preset="max")[0]
    wires = {"model": erased, "clip": clip, "vae": vae, "base_model": model, "base_clip": clip}
    wanted = {
        name: graph.draw(wire, clip, vae, "a photo of a seven", 16)
        for name, wire in {"plain": model, "erased": erased, "guarded": guarded}.items()
    }
    graph.invert(erased, clip, vae, wanted["plain"], name="learned")
    checked = graph.add("CCECheck", model=erased, clip=clip, vae=vae)[0]
    with Host.booted(tmp_path, device=DEVICE) as host:
        assert host.get("system_stats")["devices"][0]["type"] == DEVICE
        made = host.run(graph, verdict=graph.add("CCEAudit", **wires, **concept, count=0)[0], sound=checked, **wanted)
        assert host.embeddings() == ["learned.safetensors"]
    rates = {name: rate(to_pictures(made[name].cpu()), "seven") for name in wanted}
    assert rates["plain"] > max(rates["erased"], rates["guarded"])
    assert (made["verdict"], made["sound"]) == ("recovered", True)


@only_stand_in
def test_the_stand_in_catches_a_removed_move_to_the_device(model, encoded_sevens, monkeypatch):
    monkeypatch.setattr("cce_engine.backbones.backbone.send", lambda tensor, device: tensor)
    with pytest.raises(RuntimeError, match="same device"):
        draw(model, "a two", [0], steps=1)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, generator=torch.Generator(), device=DEVICE)
    with pytest.raises(TypeError, match="float64"):
        model.text.table.double()


@only_stand_in
@pytest.mark.parametrize(
    "send",
    [
        lambda x, device: x.to(device),
        lambda x, device: x.to(device, non_blocking=True).cpu().to(device, non_blocking=True),
    ],
    ids=["blocking", "and back"],
)
def test_the_stand_in_catches_a_wait_in_training(send, model, encoded_sevens, waits_in_training, monkeypatch):
    monkeypatch.setattr("cce_engine.probes.embedding.batches.send", send)
    trained(model, encoded_sevens, steps=1)
    assert {place.split(":")[0] for place in waits_in_training} == {"batches.py"}
    waits_in_training.clear()


@only_stand_in
def test_mps_gets_no_attention_matrix_that_would_abort_it(model, monkeypatch):
    """The limit is scaled down to the matrices of two of the lab's latents."""
    rows = []
    with (
        stand_in.card_of(10**11, is_mps=True),
        model.denoiser.register_forward_pre_hook(lambda module, inputs: rows.append(len(inputs[0]))),
    ):
        largest = 2 * max(model._attention_matrices())
        monkeypatch.setattr("cce_engine.backbones.stable_diffusion.LARGEST_MATRIX", largest)
        draw(model, "a two", [0, 1], steps=1, defence=defence("sld-medium"))
    assert rows == [2, 1, 2, 1]


@only_stand_in
@pytest.mark.parametrize("name", ["card in fp32", "mac", "sdxl", "sa"])
def test_full_size_fits(name, waits_in_training):
    """Up to the first training. `python -m benchmarks.small_devices` counts the other probes and precisions too."""
    from benchmarks.small_devices import CASES, count

    case = CASES[name]
    assert case.limit / 2 < max(count(replace(case, stage_count=3)).values()) <= case.limit
    if case.is_mac:  # there `send` blocks on purpose
        waits_in_training[:] = [place for place in waits_in_training if not place.startswith("devices.py")]
