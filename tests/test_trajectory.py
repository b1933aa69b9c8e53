"""The objective that trains on the sampler's own trajectory."""

from itertools import islice

import pytest
import torch
from backbones import draw
from hypothesis import given
from hypothesis import strategies as st

from cce_engine import invert, make_guard
from cce_engine.core.concepts import Concept
from cce_engine.probes.embedding.batches import Batches
from cce_engine.probes.embedding.recipes import TUNED
from cce_engine.probes.embedding.trajectory import TRAINED_STEPS, TRAJECTORY_STEPS, TrajectoryObjective, posterior_mean
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline, Sampler


@pytest.mark.core
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 2**31))
def test_the_target_is_the_posterior_mean_over_the_examples(base, count, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    examples, noisy = torch.randn(count + rows, 4, 2, 2, generator=generator).split([count, rows])
    timesteps = torch.randint(300, 1000, (rows,), generator=generator)
    means = posterior_mean(examples, noisy, *base.process.scales(base.process.times(timesteps.tolist())))
    for found, x, alpha in zip(means, noisy, base.checkpoint.schedule.alphas[timesteps], strict=True):
        shares = (
            torch.distributions.Normal(alpha.sqrt() * examples, (1 - alpha).sqrt())
            .log_prob(x)
            .sum((1, 2, 3))
            .softmax(0)
        )
        assert torch.allclose(found, torch.einsum("n,nchw->chw", shares, examples), atol=1e-4)


@pytest.mark.core
@pytest.mark.parametrize("guard", [None, "np", "sld-max"])
def test_each_latent_of_the_guarded_trajectory_is_trained_on_once(base, encoded_sevens, guard):
    pipeline = Pipeline(base, Sampler(TRAJECTORY_STEPS), make_guard(guard, "seven") if guard else NO_DEFENCE)
    batch, vectors = Batches(base, encoded_sevens, Concept("seven"), 1, 0).draw(2, TUNED), base.text.words([70])
    objective = TrajectoryObjective(pipeline, encoded_sevens, 0, 1)
    prepared = [objective.prepare(batch, vectors) for _ in range(TRAINED_STEPS)]
    trained = torch.cat([base.process.add_noise(each.latents, each.noise, each.t) for each in prepared])
    trajectory = pipeline.trajectory(base.condition_ids(batch.ids, vectors), batch.noise)
    visited = torch.cat([latents for latents, _ in islice(trajectory, TRAINED_STEPS)])
    distances, partners = (trained[:, None] - visited).flatten(2).norm(dim=2).min(1)
    assert distances.max() < 1e-3
    assert sorted(partners.tolist()) == list(range(2 * TRAINED_STEPS))


@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 0.15), pytest.param({"vectors": 16, "start": "", "length": 100}, 0.5, marks=pytest.mark.long)],
)
def test_it_does_not_invent_the_never_trained_digit(tmp_path, base, rate, settings, most):
    embedding = invert("lab", "zero", tmp_path / "x.safetensors", images="lab-zeros", objective="path", **settings)
    assert rate(draw(base, "a photo of a <x>", range(40), embedding=embedding), "zero") <= most
