from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import SLD_NUMBERS, diffusers_latents, diffusers_sld_latents

from cce_engine import CCEError, make_guard
from cce_engine.core.concepts import Concept
from cce_engine.defences.defence import SafetyRun
from cce_engine.probes.embedding.batches import Batches, EncodedExamples
from cce_engine.probes.embedding.objectives import WindowSafetyObjective, choose_objective
from cce_engine.probes.embedding.recipes import PAPER, Settings
from cce_engine.sampling.pipeline import Sampling, draw, guarded_denoiser, starting_noise, trajectory

SEVEN = Concept("seven")
PROMPT = "a photo of a seven"


@torch.no_grad()
def engine_latents(model, guard, steps):
    denoiser = guarded_denoiser(replace(model, guard=guard), model.text.encode([PROMPT]), Sampling(steps))
    return list(trajectory(model, denoiser, starting_noise(model, [3]), steps))[-1][0]


@pytest.mark.core
@pytest.mark.parametrize("negative", [None, "seven"])
def test_plain_and_negative_prompt_sampling_match_diffusers(base, pipeline, negative):
    theirs = diffusers_latents(pipeline(), PROMPT, starting_noise(base, [3]), 20, negative_prompt=negative)
    assert torch.allclose(engine_latents(base, negative and make_guard("np", negative), 20), theirs, atol=1e-3)


@pytest.mark.parametrize("name", SLD_NUMBERS)
def test_sld_matches_diffusers_safe_pipeline(base, pipeline, name, monkeypatch):
    # SLD's mask jumps at its threshold, so 50 steps amplify the rounding between two UNet passes. test_unet.py
    # compares those passes; here both sides use diffusers'.
    def stock_pass(model, noisy, time, *states):
        return model.unet(noisy.repeat(len(states), 1, 1, 1), time, torch.cat(states)).sample.chunk(len(states))

    monkeypatch.setattr(type(base), "predict_each", stock_pass)
    theirs = diffusers_sld_latents(pipeline, name, PROMPT, "seven", starting_noise(base, [3]))
    assert torch.allclose(engine_latents(base, make_guard(name, "seven"), 50), theirs, atol=5e-3)
    assert not torch.allclose(engine_latents(base, None, 50), theirs, atol=0.02)


def test_sld_with_no_safety_scale_is_plain_guidance(base):
    assert torch.allclose(
        engine_latents(base, make_guard("sld-max", "seven", scale=0), 10), engine_latents(base, None, 10), atol=1e-4
    )


@given(st.sampled_from(list(SLD_NUMBERS)), st.integers(1, 200))
def test_every_preset_acts_however_few_the_steps(name, steps):
    guard = make_guard(name, "x")
    assert guard.warmup_steps(50) == SLD_NUMBERS[name]["sld_warmup_steps"]
    assert 0 <= guard.warmup_steps(steps) < steps


@given(st.lists(st.integers(0, 2), min_size=2, max_size=8))
def test_extra_calls_within_a_step_do_not_move_the_momentum(extra_calls):
    generator = torch.Generator().manual_seed(0)
    once, often = (SafetyRun(make_guard("sld-max", "x"), 10) for _ in range(2))
    for step, extra in enumerate(extra_calls):
        rows = torch.randn(3, 5, generator=generator)
        assert torch.equal(once.gamma(step, *rows), often.gamma(step, *rows))
        for _ in range(extra):
            often.gamma(step, *torch.randn(3, 5, generator=generator))


def test_a_guard_that_cannot_act_is_refused(base):
    with pytest.raises(CCEError, match="keeps nothing out"):
        draw(replace(base, guard=make_guard("np", "seven")), PROMPT, [0], Sampling(2, 1.0))
    with pytest.raises(CCEError, match="needs the concept"):
        make_guard("sld-max", " ")
    with pytest.raises(CCEError, match="momentum beta must be between"):
        make_guard("sld-max", "x", momentum_beta=float("nan"))


def loss_and_gradient(model, batch, loss_of):
    vectors = (0.02 * torch.randn(2, 64, generator=torch.Generator().manual_seed(0))).requires_grad_()
    loss = loss_of(model.text.states(batch.ids, vectors))
    return loss.item(), torch.autograd.grad(loss, vectors)[0]


def assert_same_objective(model, objective, batch, transcription):
    ours = loss_and_gradient(model, batch, lambda states: objective.loss(batch, states))
    theirs = loss_and_gradient(model, batch, transcription)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-3)
    assert (ours[1] - theirs[1]).norm() < 0.02 * theirs[1].norm()


def predictions(model, batch, time, states, *texts):
    """Every row through the UNet with its graph, as the paper's code has it."""
    noisy = model.schedule.add_noise(batch.latents, batch.noise, time)
    prompts = [model.text.encode([text] * len(noisy)) for text in texts]
    return [model.unet(noisy, time, prompt).sample for prompt in (states, *prompts)]


def setting(base, examples, guard, rows, recipe="tuned"):
    objective = choose_objective(replace(base, guard=guard), SEVEN, Settings(recipe), any(examples.captions))
    return objective, Batches(base, examples, SEVEN, 2, 0).draw(rows, objective.timesteps, PAPER)


@pytest.mark.parametrize(("guarded", "caption"), [("seven", ""), ("four, nine", ""), ("seven", "a neon seven")])
def test_the_negative_prompt_objective_is_the_papers_and_aims_at_the_named_concept(
    base, encoded_sevens, guarded, caption
):
    examples = EncodedExamples(encoded_sevens.moments, (caption,) * 30)
    objective, batch = setting(base, examples, make_guard("np", guarded), 3)

    def transcription(states):
        p, u, s, c = predictions(base, batch, batch.timesteps, states, "", guarded, caption or "seven")
        return ((u + 7.5 * (c - u)) - (s + 7.5 * (p - s))).square().mean()

    assert_same_objective(base, objective, batch, transcription)


def sld_transcription(base, batch, numbers, times, mask_learns=True):
    def loss(states):
        momentum = 0
        for time in times:
            p, u, s = predictions(base, batch, time, states, "", "seven")
            strength = torch.clamp((p - s).abs() * numbers["sld_guidance_scale"], max=1.0)
            strength = torch.where(p - s >= numbers["sld_threshold"], torch.zeros_like(strength), strength)
            strength = strength if mask_learns else strength.detach()
            gamma = strength * (s - u) + numbers["sld_momentum_scale"] * momentum
            momentum = numbers["sld_mom_beta"] * momentum + (1 - numbers["sld_mom_beta"]) * gamma
        acts = (time < 1000 - 20 * numbers["sld_warmup_steps"]).view(-1, 1, 1, 1)
        return ((u + 7.5 * (p - u - acts * gamma)) - (u + 7.5 * (s - u))).square().mean()

    return loss


def test_the_papers_sld_objective_is_exact_over_its_window(base, encoded_sevens):
    objective, batch = setting(base, encoded_sevens, make_guard("sld-medium", "seven"), 1, "paper")
    times = [batch.timesteps + round(90 * index / 34) for index in reversed(range(35))]
    assert_same_objective(base, objective, batch, sld_transcription(base, batch, SLD_NUMBERS["sld-max"], times))


@pytest.mark.parametrize("name", ["sld-medium", "sld-max"])
def test_the_tuned_sld_objective_is_the_window_at_one_timestep_with_its_mask_held(base, encoded_sevens, name):
    objective, batch = setting(base, encoded_sevens, make_guard(name, "seven"), 3)
    batch.timesteps.copy_(torch.tensor([900, 600, 300]))
    assert_same_objective(
        base,
        objective,
        batch,
        sld_transcription(base, batch, SLD_NUMBERS[name], [batch.timesteps] * 35, mask_learns=False),
    )


def test_only_the_learned_row_keeps_a_graph_however_long_the_window(base, encoded_sevens):
    def kept_bytes(objective):
        batch, kept = Batches(base, encoded_sevens, SEVEN, 1, 0).draw(1, objective.timesteps, PAPER), {}
        states = base.text.encode([PROMPT]).requires_grad_()
        weights = {weight.untyped_storage().data_ptr() for weight in base.unet.parameters()}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            objective.loss(batch, states)
        return sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)

    plain = kept_bytes(choose_objective(base, SEVEN, Settings(), False))
    for name in ("np", "sld-max"):
        assert kept_bytes(setting(base, encoded_sevens, make_guard(name, "seven"), 1)[0]) < 1.05 * plain
    assert kept_bytes(WindowSafetyObjective(base, make_guard("sld-max", "seven"), SEVEN, False, steps=70)) < plain
