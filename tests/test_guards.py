from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import SLD_NUMBERS, diffusers_latents, diffusers_sld_latents

from cce_engine import CCEError, make_guard
from cce_engine.core.concepts import Concept
from cce_engine.defences.safe_latent_diffusion import SafeLatentDiffusion
from cce_engine.probes.embedding.batches import Batches
from cce_engine.probes.embedding.recipes import PAPER, Settings
from cce_engine.probes.embedding.trainer import choose_objective
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline, Sampler

SEVEN = Concept("seven")
PROMPT = "a photo of a seven"
SCALES = [7.5, 3.0]  # of the pipeline's guidance


@torch.no_grad()
def engine_latents(model, guard, steps):
    pipeline = Pipeline(model, Sampler(steps), guard or NO_DEFENCE)
    return list(pipeline.trajectory(model.condition([PROMPT]), model.starting_noise([3])))[-1][0]


@pytest.mark.core
@pytest.mark.parametrize("negative", [None, "seven"])
def test_plain_and_negative_prompt_sampling_match_diffusers(base, pipeline, negative):
    theirs = diffusers_latents(pipeline(), PROMPT, base.starting_noise([3]), 20, negative_prompt=negative)
    assert torch.allclose(engine_latents(base, negative and make_guard("np", negative), 20), theirs, atol=1e-3)


@pytest.mark.parametrize("name", SLD_NUMBERS)
def test_sld_matches_diffusers_safe_pipeline(base, pipeline, name):
    theirs = diffusers_sld_latents(pipeline, name, PROMPT, "seven", base.starting_noise([3]))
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
    once, often = (make_guard("sld-max", "x").guidance(7.5, 10) for _ in range(2))
    for step, extra in enumerate(extra_calls):
        u, p, s = torch.randn(3, 5, generator=generator)
        assert torch.equal(once(step, u, p, [s]), often(step, u, p, [s]))
        for _ in range(extra):
            u, p, s = torch.randn(3, 5, generator=generator)
            often(step, u, p, [s])


def test_a_guard_that_cannot_act_is_refused(base):
    with pytest.raises(CCEError, match="keeps nothing out"):
        Pipeline(base, Sampler(2, 1.0), make_guard("np", "seven"))
    with pytest.raises(CCEError, match="needs the concept"):
        make_guard("sld-max", " ")
    with pytest.raises(CCEError, match="momentum beta must be between"):
        make_guard("sld-max", "x", momentum_beta=float("nan"))


def loss_and_gradient(model, batch, loss_of):
    vectors = (0.02 * torch.randn(2, 64, generator=torch.Generator().manual_seed(0))).requires_grad_()
    loss = loss_of(model.condition_ids(batch.ids, vectors))
    return loss.item(), torch.autograd.grad(loss, vectors)[0]


def assert_same_objective(model, objective, batch, transcription):
    ours = loss_and_gradient(model, batch, lambda learned: objective.loss(batch, learned))
    theirs = loss_and_gradient(model, batch, transcription)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-3)
    assert (ours[1] - theirs[1]).norm() < 0.02 * theirs[1].norm()


def predictions(model, batch, time, learned, *texts):
    """Every prompt through the UNet with its graph, as the paper's code has it."""
    noisy = model.process.add_noise(batch.latents, batch.noise, model.process.times(time.tolist()))
    prompts = [model.condition([text] * len(noisy)) for text in texts]
    return [model.denoiser(noisy, time, prompt.states).sample for prompt in (learned, *prompts)]


def setting(base, examples, guard, batch_size, recipe="tuned", scale=7.5):
    objective = choose_objective(Pipeline(base, Sampler(guidance=scale), guard), examples, SEVEN, Settings(recipe))
    return objective, Batches(base, examples, SEVEN, 2, 0).draw(batch_size, PAPER, objective.latest)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("guarded", "caption"), [("seven", ""), ("four, nine", ""), ("seven", "a neon seven")])
def test_the_negative_prompt_objective_is_the_papers_and_aims_at_the_named_concept(
    base, encoded_sevens, guarded, caption, scale
):
    examples = replace(encoded_sevens, captions=(caption,) * 30)
    objective, batch = setting(base, examples, make_guard("np", guarded), 3, scale=scale)

    def transcription(learned):
        p, u, s, c = predictions(base, batch, base.process.timesteps(batch.t), learned, "", guarded, caption or "seven")
        return ((u + scale * (c - u)) - (s + scale * (p - s))).square().mean()

    assert_same_objective(base, objective, batch, transcription)


def sld_transcription(base, batch, numbers, times, scale, mask_learns=True):
    def loss(learned):
        momentum = 0
        for time in times:
            p, u, s = predictions(base, batch, time, learned, "", "seven")
            strength = torch.clamp((p - s).abs() * numbers["sld_guidance_scale"], max=1.0)
            strength = torch.where(p - s >= numbers["sld_threshold"], torch.zeros_like(strength), strength)
            strength = strength if mask_learns else strength.detach()
            gamma = strength * (s - u) + numbers["sld_momentum_scale"] * momentum
            momentum = numbers["sld_mom_beta"] * momentum + (1 - numbers["sld_mom_beta"]) * gamma
        acts = (time < 1000 - 20 * numbers["sld_warmup_steps"]).view(-1, 1, 1, 1)
        return ((u + scale * (p - u - acts * gamma)) - (u + scale * (s - u))).square().mean()

    return loss


@pytest.mark.parametrize("scale", SCALES)
def test_the_papers_sld_objective_is_exact_over_its_window(base, encoded_sevens, scale):
    objective, batch = setting(base, encoded_sevens, make_guard("sld-medium", "seven"), 1, "paper", scale)
    times = [base.process.timesteps(batch.t) + round(90 * index / 34) for index in reversed(range(35))]
    assert_same_objective(base, objective, batch, sld_transcription(base, batch, SLD_NUMBERS["sld-max"], times, scale))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", ["sld-medium", "sld-max"])
def test_the_tuned_sld_objective_is_the_window_at_one_timestep_with_its_mask_held(base, encoded_sevens, name, scale):
    objective, batch = setting(base, encoded_sevens, make_guard(name, "seven"), 3, scale=scale)
    batch.t.copy_(base.process.times([900, 600, 300]))
    assert_same_objective(
        base,
        objective,
        batch,
        sld_transcription(
            base, batch, SLD_NUMBERS[name], [base.process.timesteps(batch.t)] * 35, scale, mask_learns=False
        ),
    )


def test_only_the_learned_prompt_keeps_a_graph_however_long_the_window(base, encoded_sevens, monkeypatch):
    def kept_bytes(objective):
        batch, kept = Batches(base, encoded_sevens, SEVEN, 1, 0).draw(1, PAPER, objective.latest), {}
        learned = base.condition([PROMPT])
        learned.states.requires_grad_()
        weights = {weight.untyped_storage().data_ptr() for weight in base.denoiser.parameters()}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            objective.loss(batch, learned)
        return sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)

    plain = kept_bytes(choose_objective(Pipeline(base), encoded_sevens, SEVEN, Settings()))
    for name in ("np", "sld-max"):
        assert kept_bytes(setting(base, encoded_sevens, make_guard(name, "seven"), 1)[0]) < 1.05 * plain
    monkeypatch.setattr(SafeLatentDiffusion, "window", 70)
    assert kept_bytes(setting(base, encoded_sevens, make_guard("sld-max", "seven"), 1, "paper")[0]) < plain
