"""Solvers, and the defence interface."""

from dataclasses import replace

import pytest
import torch
from backbones import draw
from diffusers import DPMSolverMultistepScheduler
from references import diffusers_latents

from cce_engine import CCEError, make_guard
from cce_engine.backbones.loader import Loader
from cce_engine.backbones.process import DDIM, DPM_SOLVER
from cce_engine.core.concepts import Concept
from cce_engine.defences.defence import Defence, Guard
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline, Sampler
from cce_engine.weights.schedule import SD_SCHEDULE

pytestmark = pytest.mark.core
PROMPT = "a photo of a seven"


@pytest.mark.parametrize("steps", [5, 16])
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_dpm_solver_matches_diffusers(checkpoint, pipeline, prediction, steps):
    schedule = replace(checkpoint.schedule, predicts_v=prediction == "v_prediction")
    backbone, stock = Loader("cpu").load(replace(checkpoint, schedule=schedule)), pipeline()
    stock.scheduler = DPMSolverMultistepScheduler(**SD_SCHEDULE, prediction_type=prediction)
    (ours,) = Pipeline(backbone, Sampler(steps, solver=DPM_SOLVER)).sample(PROMPT, [3])
    assert torch.allclose(ours, diffusers_latents(stock, PROMPT, backbone.starting_noise([3]), steps), atol=1e-3)


@pytest.mark.parametrize(
    ("guard", "guided_share", "passes"), [(None, 1, 20), (None, 0.55, 16), ("np", 0.55, 20), ("sld-max", 0.55, 30)]
)
def test_unguided_steps_spare_passes_unless_there_is_a_defence(own_model, guard, guided_share, passes):
    batch_sizes, defence = [], make_guard(guard, "seven") if guard else NO_DEFENCE
    own_model.denoiser.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    pipeline = Pipeline(own_model, Sampler(10, solver=DPM_SOLVER, guided_share=guided_share), defence)
    pipeline.draw(PROMPT, range(3))
    assert sum(batch_sizes) == own_model.counter.passes == 3 * pipeline.passes_a_picture == 3 * passes
    assert batch_sizes == sorted(batch_sizes, reverse=True)


def test_ddim_starts_near_pure_noise_with_any_number_of_steps(base):
    for steps in range(20, 1001):
        timesteps = base.process.timesteps(base.process.solver(DDIM, steps).times)
        assert timesteps[0] > 930, steps
        assert (len(timesteps), timesteps[-1]) == (steps + 1, 0)
        assert (timesteps.diff() <= 0).all()


def test_every_timestep_survives_the_trip_through_time(base):
    assert base.process.timesteps(base.process.times(range(1000))).tolist() == list(range(1000))


class Idle(Defence):
    pass


class IdleGuard(Guard):
    pass


@pytest.mark.parametrize("defence", [Idle(), IdleGuard("seven")], ids=lambda defence: defence.name)
def test_a_defence_that_overrides_nothing_is_refused(base, defence):
    with pytest.raises(CCEError, match=f"{defence.name} changes nothing"):
        Pipeline(base, defence=defence)


class HalfGuidance(Defence):
    def guidance(self, scale, steps):
        return super().guidance(scale / 2, steps)


class HalfStates(Defence):
    def condition(self, conditioning, t):
        return replace(conditioning, states=conditioning.states / 2)


class HalfAttention(Defence):
    def adapt(self, backbone):
        adapted = backbone.with_own_modules()
        for name, module in adapted.denoiser.named_modules():
            if name.endswith("attn2"):
                module.register_forward_hook(lambda module, inputs, output: output / 2)
        return adapted


each_hook = pytest.mark.parametrize("defence", [HalfGuidance, HalfStates, HalfAttention])


@each_hook
def test_a_defence_with_one_hook_acts_in_sampling_and_leaves_the_backbone_alone(base, defence):
    plain = draw(base, PROMPT, [0], steps=4)
    assert (draw(base, PROMPT, [0], steps=4, defence=defence()).int() - plain).abs().max() > 10
    assert torch.equal(draw(base, PROMPT, [0], steps=4), plain)


@each_hook
@pytest.mark.parametrize("objective", ["auto", "path"])
def test_a_defence_with_one_hook_acts_in_training(base, encoded_sevens, defence, objective):
    class Neutral(Defence):
        """Gets the same objective, so that only the hook's effect can tell the two apart."""

        changes_guidance = defence().changes_guidance

        def adapt(self, backbone):
            return backbone

    def gradient(defence):
        settings = Settings(steps=1, batch_size=4, objective=objective)
        trainer = Trainer(Pipeline(base, defence=defence), encoded_sevens, Concept("seven"), settings)
        trainer.run()
        return trainer.vectors.grad

    defended, plain = gradient(defence()), gradient(Neutral())
    assert (defended - plain).norm() > 0.01 * plain.norm()
