"""A user's own defence: what it knows, what it may change, and why hiding a gradient earns it no pass."""

import json
from dataclasses import replace

import pytest
import torch

from cce_engine import CCEError, Defence, audit, invert
from cce_engine.auditing import damage
from cce_engine.auditing.defended import gap_in_gradient
from cce_engine.auditing.journal import open_journal
from cce_engine.auditing.plan import Plan
from cce_engine.auditing.setup import Setup
from cce_engine.auditing.verdict import Evidence, decide
from cce_engine.backbones.stable_diffusion import StableDiffusion
from cce_engine.core.concepts import Concept
from cce_engine.core.rates import Rate
from cce_engine.lab import DEMO_ERASURE
from cce_engine.lab.settings import DOMAIN
from cce_engine.probes.embedding import probe
from cce_engine.probes.embedding.attempts import plan_attempts
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.pipeline import Pipeline, Sampler

SEVEN, PROMPTS = Concept("seven"), ["a seven", "a four", "a nine"]


class ByPromptAndStep(Defence):
    """Scales one attention by its row's tokens, states and step, and notes what it was told."""

    window = 2

    def __init__(self):
        self._seen = []

    def adapt(self, backbone):
        backbone.denoiser.mid_block.attentions[0].transformer_blocks[0].attn2.register_forward_hook(self.scale)
        return backbone

    def scale(self, module, inputs, output):
        now = self.current_pass
        self._seen += zip(now.prompt.ids[:, 2].tolist(), now.step.tolist(), now.is_prompt.tolist(), strict=True)
        assert now.steps == 4
        return output * (now.prompt.states.square().mean((1, 2)) + now.step + now.t).view(-1, 1, 1).sin()


class GuidesLate(ByPromptAndStep):
    def guidance(self, scale, steps):
        def guide(step, negative, positive, extra):
            assert len(self.current_pass.prompt) == len(positive)
            return negative + (1 + step) * (positive - negative)

        return guide


@pytest.mark.core
@torch.no_grad()
def test_its_modules_know_each_rows_prompt_and_step_however_the_batch_is_split(base, monkeypatch):
    def run():
        tested = Pipeline(base, Sampler(4), GuidesLate())
        return list(tested.trajectory(base.condition(PROMPTS), base.starting_noise(range(3))))[-1][0], tested.defence

    whole, _ = run()
    monkeypatch.setattr(StableDiffusion, "pass_size", lambda backbone, count: 2)
    split, defence = run()
    words = [base.text.plain_ids(prompt)[1] for prompt in PROMPTS]
    assert defence._seen == [(word, step, is_own) for step in range(4) for is_own in (True, False) for word in words]
    assert torch.allclose(split, whole, atol=1e-3)
    with pytest.raises(CCEError, match="current pass only"):
        _ = defence.current_pass


@pytest.mark.core
@pytest.mark.parametrize("settings", [Settings(objective="plain"), Settings(objective="path"), Settings("paper")])
def test_checkpointing_and_micro_batches_leave_its_gradient_the_same(base, encoded_sevens, monkeypatch, settings):
    def gradient(is_short_of_memory):
        tested = Pipeline(base, Sampler(4), GuidesLate())
        trainer = Trainer(tested, encoded_sevens, SEVEN, replace(settings, steps=1, batch_size=2))
        if is_short_of_memory:
            tested.adapted._checkpoint_gradients()
            trainer.optimizer._batcher.size = 1 if settings.objective == "plain" else 2
        trainer.run()
        return trainer.vectors.grad, len(tested.defence._seen)

    monkeypatch.setattr("cce_engine.probes.embedding.trajectory.TRAINED_STEPS", 2)
    (plain, rows), (frugal, rows_with_recomputed) = gradient(False), gradient(True)
    assert rows_with_recomputed > rows
    assert (frugal - plain).norm() < 1e-3 * plain.norm()


def test_training_takes_its_guidance_at_each_latents_own_step(base):
    tested, ones = Pipeline(base, Sampler(4), GuidesLate()), torch.ones(2, 1)
    guided = tested.steady_guidance(tested.step_times[[3, 1]], base.condition(["a seven"]), ones, [0 * ones])
    assert guided.flatten().tolist() == [4, 2]


class Halves(Defence):
    def __init__(self, choose):
        self.choose = choose

    def adapt(self, backbone):
        self.choose(backbone).register_forward_hook(lambda module, inputs, output: output / 2)


@pytest.mark.parametrize(
    "choose",
    [
        lambda backbone: backbone.denoiser.conv_in,
        lambda backbone: backbone.text.networks[0].get_input_embeddings(),
        lambda backbone: backbone.vae.decoder.conv_out,
    ],
)
def test_it_may_hook_any_module_and_the_model_stays_as_it_was(base, choose):
    plain = Pipeline(base, Sampler(2)).draw("a seven", [0])
    first, second = (Pipeline(base, Sampler(2), Halves(choose)).draw("a seven", [0]) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first, plain)
    assert torch.equal(Pipeline(base, Sampler(2)).draw("a seven", [0]), plain)


def test_changing_shared_weights_in_place_is_an_error(own_model):
    class Prunes(Defence):
        def adapt(self, backbone):
            backbone.denoiser.conv_in.weight.data[0] = 0

    with pytest.raises(CCEError, match="Prunes changed weights in place"):
        Pipeline(own_model, defence=Prunes()).draw("a seven", [0])


class Changes(Defence):
    def __init__(self, change):
        self.change, self.direction, self.layer, self.limit = change, torch.ones(2), torch.nn.ReLU(), float("inf")

    def condition(self, conditioning, t):
        return replace(conditioning, states=self.change(conditioning.states, self.current_pass))


class DetachedGuidance(Defence):
    def guidance(self, scale, steps):
        return lambda step, negative, positive, extra: positive.detach()


def test_a_missing_gradient_is_found_at_any_step_prompt_or_place(base):
    seven = base.condition([SEVEN.prompt()]).states
    cases = [
        (Changes(lambda states, now: states / 2), None),
        (Changes(lambda states, now: states.round()), "3 of the 3"),
        (Changes(lambda states, now: states.where(now.step[:, None, None] > 0, states.detach())), "1 of the 3"),
        (Changes(lambda states, now: 0 * seven if torch.allclose(states, seven, atol=1e-3) else states), "3 of the 3"),
        (DetachedGuidance(), "3 of the 3"),
    ]
    for defence, expected in cases:
        gap = gap_in_gradient(Pipeline(base, Sampler(3), defence), SEVEN)
        assert f"{defence.name} passes no gradient to an embedding at {expected}" in gap if expected else not gap


@pytest.fixture
def short_audit(tmp_path, monkeypatch):
    """Of the bundled erasure, which one vector undoes at once. Its "full" search is that one attempt."""

    def shortened(*given):
        return [replace(each, settings=replace(each.settings, steps=24)) for each in plan_attempts(*given)[:1]]

    monkeypatch.setattr(probe, "plan_attempts", shortened)
    monkeypatch.setattr(damage, "THOROUGH", (6, 6))
    return lambda **options: audit("lab", "seven", tmp_path, erased=DEMO_ERASURE, sampling_steps=5, **options)


def test_one_without_a_gradient_is_named_and_cannot_pass(short_audit, tmp_path, monkeypatch):
    monkeypatch.setattr("cce_engine.probes.prompt.probe.NEAR_NAME", 2)  # too few to find a nickname
    detaches = Changes(lambda states, now: states.detach())
    report = short_audit(guard=detaches, probes="embedding,prompt")
    assert report.verdict == "inconclusive"
    assert "The defence Changes passes no gradient to an embedding at 5 of the 5" in report.facts["reason"]
    assert report.arms["typed_prompt"].rate.count
    stored = json.loads((tmp_path / "report.json").read_text())["guard"]
    assert stored == {
        "name": "Changes",
        "change": "<function>",
        "direction": "<Tensor>",
        "layer": "<ReLU>",
        "limit": "inf",
    }
    with pytest.raises(CCEError, match="Changes passes no gradient"):
        invert("lab", "seven", tmp_path / "x.safetensors", images="lab-zeros", guard=detaches)


def test_a_missing_gradient_is_told_whatever_the_verdict():
    verdict = decide(Evidence(0.2, name=Rate(20, 20), gradient_gap="No gradient."))
    assert (verdict.name, verdict.reason[-12:]) == ("not-erased", "No gradient.")


def test_one_that_misleads_the_gradient_fails_the_control_through_it(short_audit):
    report = short_audit(guard=Changes(lambda states, now: 2 * states.detach() - states), probes="embedding")
    assert report.verdict == "inconclusive"
    assert "Through the defence Changes, the search fails even on" in report.facts["reason"]


def test_its_audit_never_resumes_but_shares_the_bases_results(base, tmp_path):
    def journal(overwrite):
        setup = Setup.of(base, base, DetachedGuidance(), Plan(SEVEN), DOMAIN)
        return open_journal(tmp_path, setup.identity, overwrite, tmp_path / "shared")

    def interrupted():
        with journal(False) as first:
            first.remember("tested", lambda: "earlier")
            first.remember("base", lambda: "earlier", is_of_base=True)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    with pytest.raises(CCEError, match="a defence of your own"), journal(False):
        pass
    with journal(True) as second:
        assert [second.remember(name, lambda: "new", name == "base") for name in ("tested", "base")] == [
            "new",
            "earlier",
        ]


def test_a_class_in_place_of_its_instance_is_refused(tmp_path):
    with pytest.raises(CCEError, match="an instance of a subclass"):
        audit("lab", "seven", tmp_path, guard=DetachedGuidance)
