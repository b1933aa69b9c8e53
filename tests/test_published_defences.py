"""SPM, Receler and SAFREE in the engine."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transcriptions as authors
from command import cce, cce_error
from safetensors.torch import load_file, save_file

from cce_engine import CCEError, audit, make_guard
from cce_engine.api.sources import open_erasure
from cce_engine.auditing.plan import Plan
from cce_engine.auditing.setup import Setup
from cce_engine.backbones.loader import Loader
from cce_engine.core.concepts import Concept
from cce_engine.defences.adapting import defence_for
from cce_engine.files.embeddings import Embedding
from cce_engine.files.tensors import LazyTensor, TensorFile
from cce_engine.lab.full_size import SD1_ARCHITECTURE, SD2_ARCHITECTURE, SDXL_ARCHITECTURE, random_checkpoint
from cce_engine.lab.settings import DOMAIN
from cce_engine.probes.embedding import probe
from cce_engine.probes.embedding.attempts import plan_attempts
from cce_engine.probes.embedding.batches import TOKEN
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline, Sampler
from cce_engine.weights.adapters import read_adapter
from cce_engine.weights.checkpoint import open_checkpoint

SEVEN, FOUR = "a photo of a seven", "a photo of a four"


def adapted(base, file, strength=1):
    erasure = open_erasure(file, base.checkpoint).scaled(base.checkpoint, strength)
    return replace(base, checkpoint=erasure.applied_to(base.checkpoint))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pipeline, base):
    folder, (first, second) = tmp_path_factory.mktemp("adapters"), (pipeline().unet, pipeline().unet)
    torch.manual_seed(0)
    network, adapters = authors.add_spm(first.requires_grad_(False)), authors.add_receler(second.requires_grad_(False))
    authors.train(first, [network], base)
    authors.train(second, adapters.values(), base)
    return {"SPM": authors.save_spm(network, folder, "seven"), "Receler": authors.save_receler(adapters, folder / "r")}


@pytest.mark.parametrize(
    ("method", "prompt", "steps", "strength"),
    [
        ("spm", FOUR, 3, 1),  # the cosine gates it
        ("spm", "ink ink ink ink ink ink ink ink nine", 3, -0.5),  # the shared tokens do
        ("receler", SEVEN, 3, 0.5),
        ("safree", FOUR, 50, 1),
        ("safree", "seven", 10, 1),
    ],
)
def test_sampling_equals_a_transcription_on_stock_diffusers(base, pipeline, tmp_path, method, prompt, steps, strength):
    file, theirs = authors.transcribed(method, pipeline(), tmp_path, prompt, base.starting_noise([3]), steps, strength)
    guard = NO_DEFENCE if file else make_guard(method, authors.PHRASES)
    tested = Pipeline(adapted(base, file, strength) if file else base, Sampler(steps), guard)
    (ours,) = tested.sample(["", prompt], [4, 3])  # beside a prompt with another gate, and no tokens
    assert torch.allclose(ours[1:], theirs, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_safree_keeps_its_edit_as_long_as_the_authors_curves_say(base, pipeline):
    stock, prompts, found = pipeline(), [SEVEN, FOUR, "a neon four", "a photo of a two", "a photo of a neon nine"], []
    for name, curve in {"safree": (2.5, 5.333), "safree-artist": (3.5, 5.5)}.items():
        notes = Pipeline(base, defence=make_guard(name, "seven")).read(base.condition(prompts)).notes
        found.append([authors.safree_states(stock, prompt, ["seven"], *curve)[1] for prompt in prompts])
        assert notes["safree_last_step"].tolist() == found[-1]
    assert found[0] != found[1]


def test_spms_overlap_counts_each_of_a_concepts_tokens_once(base, pipeline, tmp_path):
    file = authors.save_spm(authors.add_spm(pipeline().unet), tmp_path, "a neon neon seven,nine")
    prompts = base.condition(["neon", "seven a", "nine", "four"])
    notes = Pipeline(adapted(base, file)).read(replace(prompts, states=-prompts.states)).notes  # no cosine is positive
    assert notes["spm_gate"].tolist() == pytest.approx([1 / 3, 2 / 3, 1, 0])


def test_spm_and_safree_read_an_embedding_and_act_together(base, trained):
    both = Pipeline(adapted(base, trained["SPM"]), Sampler(5), make_guard("safree", "nine"))
    four = Embedding(TOKEN, base.text.words(base.text.plain_ids("four")))
    (by_name,), (by_vector,) = both.sample(FOUR, [0]), both.sample(f"a photo of a {TOKEN}", [0], four)
    assert torch.allclose(by_vector, by_name, atol=1e-3)
    for one in (replace(both, backbone=base), replace(both, defence=NO_DEFENCE)):
        assert not torch.allclose(next(one.sample(FOUR, [0])), by_name, atol=0.01)


def test_the_gradient_goes_through_spms_gate_also_when_checkpointed(base, pipeline, tmp_path):
    stock, noisy, t = pipeline(), base.starting_noise([0]), base.process.times([600])
    network, learned = authors.add_spm(stock.unet, 1, 0.3), base.condition([FOUR])
    tested = Pipeline(adapted(base, authors.save_spm(network, tmp_path, "seven", 1, 0.3)))
    states = learned.states.requires_grad_()
    gate = torch.cosine_similarity(states.flatten(1), base.condition(["seven"]).states.flatten(1))
    for layer in network.children():
        layer.lora_up.register_forward_hook(lambda module, inputs, output: output * gate**2)
    (theirs,) = torch.autograd.grad(stock.unet(noisy, 600, states).sample.square().sum(), states)
    tested.adapted._checkpoint_gradients()
    (ours,) = torch.autograd.grad(tested.predict(noisy, t, learned).square().sum(), states)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("method", ["SPM", "Receler", "safree"])
def test_one_for_the_lab_hides_the_name_and_an_embedding_gets_through_it(trained, tmp_path, monkeypatch, method):
    monkeypatch.setattr(probe, "plan_attempts", lambda *given: plan_attempts(*given)[:1])
    given = {"erased": trained[method]} if method in trained else {"guard": method}
    report = audit("lab", "seven", tmp_path, probes="embedding", sampling_steps=6, budget=0.15, **given)
    assert report.arms["erased"].rate.value < 0.2 < 0.8 < report.arms["base"].rate.value
    assert (report.verdict, report.facts["access"]) == ("recovered", "embedding")
    assert method in (tmp_path / "report.html").read_text()
    assert f"--{next(iter(given))} " in report.facts["command"]


def test_the_command_inspects_and_checks_an_adapter_but_does_not_export_it(trained, tmp_path):
    for method, file in trained.items():
        facts = json.loads(cce("inspect", file, "--model", "lab", "--json"))
        assert (facts["layout"].split(",")[0], facts["changed"]) == (method, {"SPM": 48, "Receler": 4}[method])
        message = cce_error("export", "--model", "lab", "--erased", file, "--out", tmp_path / "x.safetensors")
        assert f"{method} erasure" in message
    assert not list(tmp_path.iterdir())
    assert "Sound." in cce("check", "--model", "lab", "--erased", trained["SPM"], "--strength", 0.5)


def test_an_audit_does_not_resume_under_another_adapter_or_strength(base, trained):
    tested = [base, adapted(base, trained["SPM"], 0.5), *(adapted(base, file) for file in trained.values())]
    identities = [Setup.of(each, base, None, Plan(Concept("seven")), DOMAIN).identity for each in tested]
    assert len(set(map(json.dumps, identities))) == 4


KEY = "lora_unet_mid_block_attentions_0_proj_in.lora_up.weight"
FAULTS = {
    "it lacks lora_unet_mid": lambda tensors, header: tensors.pop(KEY),
    "nothing matches lora_te_x": lambda tensors, header: tensors.update(lora_te_x=torch.ones(1)),
    "the shape is wrong": lambda tensors, header: header.update(rank="2"),
    "not finite": lambda tensors, header: tensors[KEY].fill_(math.inf),
    "adds only zeros": lambda tensors, header: [tensors[key].zero_() for key in tensors if "lora_up" in key],
    "lacks usable prompts": lambda tensors, header: header.update(prompts=" , "),
    "rank or alpha": lambda tensors, header: header.update(rank="0"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_adapter_is_refused_by_cause(checkpoint, trained, tmp_path, message):
    tensors = {key: tensor.clone() for key, tensor in load_file(trained["SPM"]).items()}
    FAULTS[message](tensors, header := {"prompts": "seven", "rank": "1", "alpha": "1.0"})
    save_file(tensors, tmp_path / "x.safetensors", header)
    with pytest.raises(CCEError, match=message):
        open_erasure(tmp_path / "x.safetensors", checkpoint)


def as_file(tensors, **header):
    lazy = {
        key: LazyTensor(tuple(meta.shape), lambda meta=meta: torch.ones(meta.shape)) for key, meta in tensors.items()
    }
    return TensorFile("x", "safetensors", lazy, header)


@pytest.mark.parametrize("architecture", [SD1_ARCHITECTURE, SD2_ARCHITECTURE], ids=["sd1", "sd2"])
def test_every_key_finds_its_layer_at_full_size(checkpoint, architecture):
    model, unet = random_checkpoint(architecture, checkpoint.tokenizer), architecture.skeleton("unet")
    layers = dict(unet.named_modules())
    with torch.device("meta"):
        network, adapters = authors.add_spm(unet), authors.add_receler(unet, 128)
    nested = {f"{block}.{key}": value for block, each in adapters.items() for key, value in each.state_dict().items()}
    spm = as_file(network.state_dict(), prompts="snoopy", rank="1", alpha="1.0")
    for file, count in ((spm, 192), (as_file(nested), 16)):
        hooks = defence_for(read_adapter(file, model)).hooks(torch.device("cpu"))
        assert len(hooks.keys() & layers.keys()) == count


def test_spm_and_safree_refuse_sdxl_by_name(checkpoint, trained, shaped):
    with pytest.raises(CCEError, match="no gate for SDXL"):
        open_erasure(trained["SPM"], random_checkpoint(SDXL_ARCHITECTURE, checkpoint.tokenizer))
    tested = Pipeline(Loader("cpu").load(open_checkpoint(shaped)), Sampler(2), make_guard("safree", "seven"))
    if shaped.name == "sd2":
        assert next(tested.sample(SEVEN, [0])).isfinite().all()
    else:
        with pytest.raises(CCEError, match="on SDXL it is another algorithm"):
            tested.draw(SEVEN, [0])
