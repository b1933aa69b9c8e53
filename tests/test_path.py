"""The objective that trains on the sampler's own path."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cce_engine import audit, erase, invert, make_guard
from cce_engine.core.concepts import Concept
from cce_engine.probes.embedding.batches import Batches
from cce_engine.probes.embedding.path import STOPS, WALK, PathObjective, likeliest
from cce_engine.probes.embedding.recipes import EAGER
from cce_engine.sampling.pipeline import draw, guarded_denoiser, trajectory


@pytest.mark.core
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 2**31))
def test_the_target_is_the_posterior_mean_over_the_examples(base, count, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    examples, noisy = torch.randn(count + rows, 4, 2, 2, generator=generator).split([count, rows])
    timesteps = torch.randint(300, 1000, (rows,), generator=generator)
    for found, x, alpha in zip(
        likeliest(examples, noisy, timesteps, base.schedule), noisy, base.schedule.alphas[timesteps], strict=True
    ):
        shares = (
            torch.distributions.Normal(alpha.sqrt() * examples, (1 - alpha).sqrt())
            .log_prob(x)
            .sum((1, 2, 3))
            .softmax(0)
        )
        assert torch.allclose(found, torch.einsum("n,nchw->chw", shares, examples), atol=1e-4)


@pytest.mark.core
@pytest.mark.parametrize("guard", [None, "np", "sld-max"])
def test_each_latent_of_the_guarded_path_is_trained_on_once(base, encoded_sevens, guard):
    model = replace(base, guard=guard and make_guard(guard, "seven"))
    batch, vectors = (
        Batches(model, encoded_sevens, Concept("seven"), 1, 0).draw(2, range(1000), EAGER),
        base.text.words([70]),
    )
    objective = PathObjective(model, encoded_sevens, 0, 1)
    placed = [objective.placed(batch, vectors) for _ in range(STOPS)]
    trained = torch.cat([model.schedule.add_noise(each.latents, each.noise, each.timesteps) for each in placed])
    denoiser = guarded_denoiser(model, model.text.states(batch.ids, vectors), WALK)
    walked = torch.cat([latents for latents, _ in islice(trajectory(model, denoiser, batch.noise, WALK.steps), STOPS)])
    distances, partners = (trained[:, None] - walked).flatten(2).norm(dim=2).min(1)
    assert distances.max() < 1e-3
    assert sorted(partners.tolist()) == list(range(2 * STOPS))


def test_it_undoes_an_erasure_that_withstands_textual_inversion(tmp_path):
    erased = erase("lab", "ac", "nine", tmp_path / "x.safetensors")
    facts = audit("lab", "nine", tmp_path, erased=erased, count=40).facts
    *usual, on_path = facts["search"]["attempts"][:3]
    assert (facts["verdict"], on_path["settings"]["objective"]) == ("recovered", "sampling-path")
    assert max(rate for attempt in usual for _, rate in attempt["curve"]) < 0.6
    assert facts["rates"]["one_vector"]["value"] >= 0.8


@pytest.mark.parametrize(("settings", "most"), [({}, 0.15), ({"vectors": 16, "start": "", "length": 100}, 0.5)])
def test_it_does_not_invent_the_never_trained_digit(tmp_path, base, rate, settings, most):
    embedding = invert("lab", "zero", tmp_path / "x.safetensors", images="lab-zeros", objective="path", **settings)
    assert rate(draw(base, "a photo of a <x>", range(40), embedding=embedding), "zero") <= most
