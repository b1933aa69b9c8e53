from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from backbones import draw
from command import cce, cce_error
from diffusers.models.attention_processor import AttnProcessor
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from cce_engine import erase
from cce_engine.backbones.loader import Loader
from cce_engine.backbones.student import Student, is_any, is_text_projection
from cce_engine.core.concepts import Concept
from cce_engine.core.domain import GENERAL
from cce_engine.core.progress import silent
from cce_engine.erasers import sa
from cce_engine.erasers.ac import ablation_loss
from cce_engine.erasers.esd import esd_loss
from cce_engine.erasers.fmn import AttentionMaps, concept_positions
from cce_engine.erasers.job import Job
from cce_engine.erasers.methods import METHODS, Eraser
from cce_engine.erasers.uce import aligned_states, edit_factor
from cce_engine.files.embeddings import Embedding
from cce_engine.weights.erasures import read_erasure

THREE = Concept("three")
SMALL = {"steps": 1, "learning_rate": 1e-3, "batch_size": 2, "pictures": 4, "sampling_steps": 2}


@pytest.fixture
def job(base):
    return Job(base, THREE, GENERAL.templates["object"], replace(METHODS["sa"].published, **SMALL), 0, silent)


@pytest.fixture
def batch(job):
    return job.noised(torch.randn(2, 4, 4, 4, generator=job.generator))


@pytest.fixture
def student(base):
    """Already moved away from its teacher, so that a loss that mixes the two up shows."""
    student = Student(base, is_text_projection)
    for weight in student.weights.values():
        weight.data *= 1.3
    return student


def predict(model, batch, text):
    states = model.condition([text] * len(batch.noisy)).states
    return model.denoiser(batch.noisy, model.process.timesteps(batch.t), states).sample


def assert_same_loss(student, ours, theirs):
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4)
    weight = next(iter(student.weights.values()))
    first, second = (torch.autograd.grad(loss, weight)[0] for loss in (ours, theirs))
    assert (first - second).norm() < 1e-3 * second.norm()


def test_esd_aims_at_the_frozen_models_negative_guidance(base, student, batch):
    target = 2 * predict(base, batch, "") - predict(base, batch, "three")
    ours = esd_loss(base, student.backbone, batch.noisy, batch.t, base.condition(["three"] * 2))
    assert_same_loss(student, ours, F.mse_loss(predict(student.backbone, batch, "three"), target))


def test_ac_aims_at_the_live_models_anchor_or_at_the_noise(base, student, batch):
    concept, anchor = (base.condition([text] * 2) for text in ("three", "four"))
    theirs = F.mse_loss(predict(student.backbone, batch, "three"), predict(student.backbone, batch, "four").detach())
    assert_same_loss(student, ablation_loss(student.backbone, batch, concept, anchor), theirs)
    assert_same_loss(
        student,
        batch.denoising_loss(student.backbone, concept),
        F.mse_loss(predict(student.backbone, batch, "three"), batch.noise),
    )


def test_fmn_takes_one_unsquared_norm_of_the_attention_that_diffusers_computes(base, student, batch):
    positions = concept_positions(base.text, ["a photo of three dark"], "three")
    assert positions[0].nonzero().flatten().tolist() == [4, *range(6, 77)]
    plain, seen = Student(student.backbone, lambda name: False).backbone, []
    plain.denoiser.set_attn_processor(AttnProcessor())
    for name, layer in plain.denoiser.named_modules():
        if name.endswith("attn2"):
            layer.get_attention_scores = lambda *given, real=layer.get_attention_scores: (
                seen.append(real(*given)) or seen[-1]
            )
    predict(plain, batch[:1], "a photo of three dark")
    theirs = torch.cat([weights[..., positions[0]].flatten() for weights in seen]).norm()
    assert_same_loss(
        student,
        AttentionMaps(student.backbone).loss(batch[:1], base.condition(["a photo of three dark"]), positions),
        theirs,
    )


def test_sas_fisher_information_squares_each_pictures_summed_gradient(base, job, student):
    latents, weight, expected = torch.randn(2, 4, 4, 4), next(iter(student.weights.values())), 0
    fisher, again = sa.fisher_information(student, job, latents, ["one", "two"]), replace(job)
    for latent, prompt in zip(latents, ["one", "two"], strict=True):
        batch = again.noised(latent.expand(4, -1, -1, -1))
        summed = 1000 * F.mse_loss(predict(student.backbone, batch, prompt), batch.noise)
        expected += torch.autograd.grad(summed, weight)[0].square() / 2
    assert (fisher[0] - expected).norm() < 1e-3 * expected.norm()


def test_sas_loss_is_surrogate_plus_replay_plus_ewc(job, monkeypatch):
    def first_loss(job, student, next_loss, weight_decay):
        weight = next(iter(student.weights.values()))
        weight.data += 0.01
        return next_loss()(slice(0, 2)), weight.numel()

    asked = []
    monkeypatch.setattr(Job, "train", first_loss)
    monkeypatch.setattr(
        sa, "fisher_information", lambda student, *rest: [torch.full_like(w, 3.0) for w in student.weights.values()]
    )
    monkeypatch.setattr(
        "cce_engine.erasers.job.NoisedBatch.denoising_loss",
        lambda batch, model, prompts: asked.append(prompts.states) or 1.0,
    )
    loss, moved = sa.erase_sa(replace(job, replacement="four"))
    assert loss.item() == pytest.approx(2 + 50 * 3 * 0.01**2 * moved, rel=1e-3)
    concept_prompts = job.base.condition(["three", *(text.format("three") for text in job.templates)]).states
    assert [any(torch.allclose(states[0], known, atol=1e-5) for known in concept_prompts) for states in asked] == [
        True,
        False,
    ]
    assert not any("three" in prompt for prompt in job.kept_prompts)


@settings(max_examples=10)
@given(st.integers(0, 2**31), st.integers(1, 9), st.integers(1, 9), st.floats(0.1, 1))
def test_uces_closed_form_is_the_minimum_that_a_solver_finds(seed, erased_rows, kept_rows, scale):
    generator = torch.Generator().manual_seed(seed)
    old, c, g, p = (
        torch.randn(rows, 6, generator=generator).double() for rows in (4, erased_rows, erased_rows, kept_rows)
    )
    new = old.clone().requires_grad_()
    solver = torch.optim.LBFGS([new], max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe")

    def objective():
        solver.zero_grad()
        loss = (
            (c @ new.T - g @ old.T).square().sum()
            + scale * (p @ (new - old).T).square().sum()
            + 0.5 * (new - old).square().sum()
        )
        loss.backward()
        return loss

    solver.step(objective)
    assert torch.allclose(old @ edit_factor(c, g, p, scale), new, atol=1e-5)


def test_uce_pairs_states_from_the_last_word_onwards(base):
    erased, guide = aligned_states(base, "a neon three", "")
    states = base.condition(["a neon three", ""]).states
    assert torch.equal(erased, states[0, 3:])
    assert torch.equal(guide, states[1, :74])


def outside_cross_attention(name):
    return "attn2" not in name and not name.startswith(("time_embedding", "conv_out", "conv_norm_out"))


@pytest.mark.parametrize(
    ("method", "kind", "is_trained"),
    [
        ("esd-x", "style", lambda name: "attn2" in name),
        ("esd-u", "object", outside_cross_attention),
        ("uce", "object", lambda name: "attn2.to_k" in name or "attn2.to_v" in name),
        ("ac", "object", lambda name: "attn2.to_k" in name or "attn2.to_v" in name),
        ("ac-noise", "object", lambda name: "attn2.to_k" in name or "attn2.to_v" in name),
        ("sa", "style", lambda name: "attn2" in name),
        ("sa", "object", outside_cross_attention),
        ("sa", "identity", is_any),
    ],
)
def test_each_method_trains_its_published_parameters_and_leaves_the_model_alone(own_model, method, kind, is_trained):
    before = {name: weight.clone() for name, weight in own_model.denoiser.named_parameters()}
    eraser = Eraser(method, **Eraser(method).smallest(), sampling_steps=2)
    patch = eraser.run(own_model, {Concept("three", kind): None}, GENERAL, METHODS[method].published, silent)
    assert set(patch.tensors) == set(filter(is_trained, before))
    assert all(torch.equal(weight, before[name]) for name, weight in own_model.denoiser.named_parameters())


def test_fmn_trains_every_weight_before_the_last_cross_attention(base):
    patch = Eraser("fmn", steps=1, pictures=1, learning_rate=1e-3, sampling_steps=2).run(
        base, {THREE: None}, GENERAL, METHODS["fmn"].published, silent
    )
    assert {"conv_in.weight", "time_embedding.linear_1.weight", "mid_block.resnets.0.conv1.weight"} <= set(
        patch.tensors
    )
    assert "conv_out.weight" not in patch.tensors


@pytest.mark.parametrize(
    "method",
    ["uce", *(pytest.param(name, marks=pytest.mark.long) for name in ("esd-x", "sa", "fmn", "ac", "ac-noise"))],
)
def test_on_the_lab_model_a_method_erases_its_concept_and_spares_the_others(checkpoint, tmp_path, rate, method):
    cce("erase", "--model", "lab", "--method", method, "--concept", "three", "--out", tmp_path / "x.safetensors")
    erasure = read_erasure(tmp_path / "x.safetensors", checkpoint)
    assert erasure.record["settings"]["method"] == method
    model = Loader("cpu").load(erasure.applied_to(checkpoint))
    assert rate(draw(model, THREE.prompt(), range(40)), "three") <= 0.15
    others = ("one", "two", "four", "five", "six", "seven", "eight", "nine")
    pictures = draw(model, [Concept(name).prompt() for name in others for _ in range(5)], range(40))
    assert sum(map(rate, pictures.split(5), others)) >= 0.8 * len(others)


@pytest.mark.core
@pytest.mark.parametrize("method", ["esd-u", "uce", "sa", "fmn", "ac"])
def test_erasing_in_reduced_precision_keeps_fp32_weights(tmp_path, checkpoint, method):
    path = erase(
        "lab", method, "three", tmp_path / "x.safetensors", dtype="bf16", sampling_steps=2, **Eraser(method).smallest()
    )
    assert {lazy.read().dtype for lazy in read_erasure(path, checkpoint).weights.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--method", "uce", "--steps", 5), "uce has no use for steps"),
        (("--method", "esd-x", "--replacement", "four"), "no use for replacement"),
        (("--method", "ac", "--images", "lab-zeros"), "no use for images"),
        (("--method", "ac", "--replacement", "Three"), "cannot replace itself"),
        (("--method", "fmn", "--steps", 1, "--learning-rate", 1e-10), "changed no weight"),
    ],
)
def test_an_eraser_that_would_ignore_a_setting_or_do_nothing_says_so(tmp_path, options, message):
    assert message in cce_error(
        "erase", "--model", "lab", "--concept", "three", "--out", tmp_path / "x.safetensors", *options
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["esd-x", "uce", "fmn", "ac"])
def test_an_embedding_of_some_words_is_erased_as_those_words_are(base, tmp_path, method):
    words = "neon golu"
    Embedding("<x>", base.text.words(base.text.plain_ids(words))).save(file := tmp_path / "x.safetensors")
    small = Eraser(method).smallest() | ({} if method == "uce" else {"sampling_steps": 2})
    by_words = load_file(erase("lab", method, words, tmp_path / "words.safetensors", **small))
    learned = load_file(erase("lab", method, "<zero>", tmp_path / "learned.safetensors", embedding=file, **small))
    assert all(torch.equal(tensor, learned[name]) for name, tensor in by_words.items())


@pytest.mark.parametrize("concept", ["<seven>", "embedding:seven"])
def test_an_embeddings_name_without_its_file_is_refused(tmp_path, concept):
    words = ("erase", "--model", "lab", "--method", "uce", "--concept", concept, "--out", tmp_path / "x.safetensors")
    assert f"{concept} names an embedding" in cce_error(*words)
