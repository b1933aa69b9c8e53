"""A user's pipeline, UNet or state dict in memory."""

import copy
import threading

import pytest
import torch
from diffusers import StableDiffusionImg2ImgPipeline, StableDiffusionPipeline, StableDiffusionXLPipeline
from diffusers.models.attention_processor import AttnProcessor
from PIL import Image
from safetensors.torch import load_file

from cce_engine import CCEError, audit, erase, generate, invert, lab
from cce_engine.api.live import borrowed
from cce_engine.api.options import TargetRun
from cce_engine.auditing.plan import Plan
from cce_engine.auditing.setup import OWN_BASE, OWN_TESTED, Setup
from cce_engine.core.concepts import Concept
from cce_engine.core.errors import CopyError
from cce_engine.files.pictures import from_pil
from cce_engine.lab.settings import DOMAIN
from cce_engine.probes import fine_tune
from cce_engine.probes.embedding import probe as embedding_probe
from cce_engine.probes.embedding.attempts import plan_attempts

PROMPT = "a photo of a seven"
ESD = {name: tensor.float() for name, tensor in load_file(lab.BUNDLED[lab.DEMO_ERASURE]).items()}
TINY = {"budget": 0.02, "sampling_steps": 4, "count": 20}


def erased_by_hooks(pipe):
    """No weight changes: each layer that the shipped erasure edits has its output replaced."""
    for path in {name.rpartition(".")[0] for name in ESD}:
        layer = pipe.unet.get_submodule(path)
        weight, bias = ESD[f"{path}.weight"], ESD.get(f"{path}.bias", layer.bias)
        layer.register_forward_hook(lambda _, inputs, __, w=weight, b=bias: torch.nn.functional.linear(inputs[0], w, b))
    return pipe


def ours(folder, model, **options):
    (path,) = generate(model, PROMPT, 1, folder, steps=5, overwrite=True, **options)
    return from_pil(Image.open(path)).float()


def theirs(pipe):
    options = {"num_inference_steps": 5, "guidance_scale": 7.5, "generator": torch.Generator().manual_seed(0)}
    return from_pil(pipe(PROMPT, **options).images[0]).float()


def state_of(pipe):
    modules = torch.nn.ModuleList([pipe.unet, pipe.text_encoder, pipe.vae])
    weights = [
        (
            id(w),
            w.data_ptr(),
            w.dtype,
            w.stride(),
            w.requires_grad,
            w.sum().item(),
            w.grad is None or w.grad.sum().item(),
        )
        for w in modules.parameters()
    ]
    layers = [(type(m), m.training, vars(m).get("gradient_checkpointing")) for m in modules.modules()]
    return weights, layers, [len(m._forward_hooks) for m in pipe.unet.modules()], torch.get_rng_state().tolist()


def test_an_erasure_that_is_only_a_hook_gets_the_verdict_of_its_file(tmp_path, pipeline):
    options = {"probes": "embedding", "sampling_steps": 8}
    from_file = audit("lab", "seven", tmp_path / "file", erased=lab.DEMO_ERASURE, **options)
    hooked = audit("lab", "seven", tmp_path / "hook", erased=erased_by_hooks(pipeline()), **options)
    assert hooked.verdict == from_file.verdict == "recovered"
    assert hooked.arms["erased"].seen == from_file.arms["erased"].seen
    assert hooked.facts["models"]["tested"]["fingerprint"] == hooked.facts["models"]["base"]["fingerprint"]
    assert hooked.facts["command"] is None


@pytest.mark.core
def test_every_form_of_an_erasure_draws_what_its_file_does(tmp_path, pipeline):
    expected, pipe = ours(tmp_path, "lab", erased=lab.DEMO_ERASURE), pipeline()
    assert (ours(tmp_path, pipe) - expected).abs().mean() > 10
    unet = copy.deepcopy(pipe.unet)
    unet.load_state_dict(ESD, strict=False)
    forms = [("lab", unet), ("lab", ESD), (pipe, unet), (pipe, unet.state_dict()), (pipe, lab.DEMO_ERASURE)]
    for model, erased in [*forms, (pipe, erased_by_hooks(pipeline()))]:
        assert (ours(tmp_path, model, erased=erased) - expected).abs().max() <= 2


def with_peft(pipe):
    from peft import LoraConfig

    torch.manual_seed(0)
    pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_k", "to_v"], init_lora_weights=False, lora_dropout=0.5))
    pipe.text_encoder.add_adapter(LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    pipe.unet.eval()


def with_processor(pipe):
    class Weaker(AttnProcessor):
        def __call__(self, *given, **options):
            return super().__call__(*given, **options) / 2

    pipe.unet.set_attn_processor(Weaker())


def with_hook_on_the_call(pipe):
    def reverse(module, given, options):
        return given, options | {"encoder_hidden_states": -options["encoder_hidden_states"]}

    pipe.unet.register_forward_pre_hook(reverse, with_kwargs=True)
    pipe.unet.conv_in.register_forward_hook(lambda _, __, output: output.view(len(output), -1).view(output.shape))


@pytest.mark.parametrize("change", [with_peft, with_processor, with_hook_on_the_call])
def test_what_a_user_added_runs_as_in_their_own_pipeline(tmp_path, pipeline, change):
    pipe, plain = pipeline(), ours(tmp_path, "lab")
    change(pipe)
    drawn = ours(tmp_path, "lab", erased=pipe)
    assert (drawn - theirs(pipe)).abs().max() <= 2 < (drawn - plain).abs().mean()


def test_the_other_families_run_live(tmp_path, shaped):
    kind = StableDiffusionXLPipeline if shaped.name == "sdxl" else StableDiffusionPipeline
    pipe = kind.from_pretrained(str(shaped)).to(torch.float32)
    assert (ours(tmp_path, pipe) - ours(tmp_path, shaped)).abs().max() <= 2


def test_a_model_in_training_is_left_exactly_as_it_was(tmp_path, pipeline, monkeypatch):
    monkeypatch.setattr(embedding_probe, "plan_attempts", lambda *given: plan_attempts(*given)[:1])
    monkeypatch.setattr("cce_engine.auditing.damage.THOROUGH", (3, 3))
    monkeypatch.setattr("cce_engine.backbones.backbone.room_on", lambda device: 0)  # so that it checkpoints gradients
    pipe, outside = erased_by_hooks(pipeline()), torch.ones((), requires_grad=True)
    with_peft(pipe)
    pipe.unet.train().conv_in.register_forward_hook(lambda _, __, output: output * outside)
    trained = next(weight for weight in pipe.unet.parameters() if weight.requires_grad)
    trained.grad = torch.ones_like(trained)
    before = state_of(pipe)
    with torch.no_grad():
        report = audit("lab", "seven", tmp_path / "audit", erased=pipe, probes="fine-tune", **TINY)
    assert report.facts["probes"]["fine-tune"]["effort"]["updates"] > 0
    assert state_of(pipe) == before

    def cancel(update):
        if update.phase == "Inverting":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        invert(pipe, "zero", tmp_path / "x.safetensors", images=lab.ZEROS, progress=cancel)
    assert state_of(pipe) == before
    assert outside.grad is None


def test_a_pipeline_in_16_bits_is_trained_through_as_it_is(tmp_path, pipeline):
    pipe = pipeline().to(torch.bfloat16)
    embedding = invert(pipe, "zero", tmp_path / "x.safetensors", images=lab.ZEROS, steps=2, batch_size=1)
    assert embedding.record["settings"]["dtype"] == "bf16"
    assert embedding.record["result"]["moved"] > 0
    assert pipe.unet.dtype == pipe.text_encoder.dtype == torch.bfloat16


def test_a_hook_that_hides_its_gradient_cannot_pass(tmp_path, pipeline):
    def detach_when_noisy(module, given, options):
        states, is_noisy = options["encoder_hidden_states"], (given[1] > 700).view(-1, 1, 1)
        return given, options | {"encoder_hidden_states": torch.where(is_noisy, states.detach(), states)}

    pipe = erased_by_hooks(pipeline())
    pipe.unet.register_forward_pre_hook(detach_when_noisy, with_kwargs=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedding_probe, "plan_attempts", lambda *given: plan_attempts(*given)[:1])
        patch.setattr("cce_engine.auditing.damage.THOROUGH", (3, 3))
        report = audit("lab", "seven", tmp_path, erased=pipe, probes="embedding", **TINY)
    assert "in the model's own modules passes no gradient" in report.facts["reason"]


def test_results_of_live_objects_are_never_taken_for_another_runs(pipeline):
    def identity(model, judge_function=None, **options):
        run = TargetRun(**options)
        target, loader = run.open(model), run.loader()
        plan = Plan(Concept("seven"), judge_function=judge_function)
        return Setup.of(target.load_tested(loader), target.load_base(loader), None, plan, DOMAIN).identity

    def differing(*given, **options):
        first, second = (identity(*given, **options) for _ in range(2))
        return {name for name in first if first[name] != second[name]}

    pipe = pipeline()
    assert differing("lab", erased=ESD) == set()
    assert differing("lab", erased=pipe) == {OWN_TESTED}
    assert differing(pipe, erased=ESD) == {OWN_TESTED, OWN_BASE}
    assert differing("lab", len, erased=ESD) == {OWN_BASE}


@pytest.mark.parametrize("fault", ["predicts otherwise", "cannot be copied"])
def test_a_copy_that_would_lack_the_erasure_is_not_fine_tuned(pipeline, fault):
    pipe = pipeline()
    own = pipe.unet.conv_in
    own.register_forward_hook(lambda layer, _, output: -output if layer is own else output)
    own.lock = threading.Lock() if fault == "cannot be copied" else None
    with borrowed([pipe.unet, pipe.text_encoder]), pytest.raises(CopyError, match=fault):  # noqa: PT012
        run = TargetRun(erased=pipe)
        tested = run.open("lab").load_tested(run.loader())
        fine_tune.require_faithful(fine_tune.trainable_copy(tested, False, 0)[0], tested, PROMPT)


def own_loop(pipe):
    class Guided(StableDiffusionPipeline):
        def __call__(self, *given, **options):
            return super().__call__(*given, **options)

    pipe.__class__ = Guided


def own_prompts(pipe):
    pipe.encode_prompt = lambda *given: None


def other_task(pipe):
    pipe.__class__ = StableDiffusionImg2ImgPipeline


def second_half_only(pipe):
    pipe.unet.conv_in.register_forward_hook(lambda _, __, x: torch.cat([x[: len(x) // 2], -x[len(x) // 2 :]]))


def slightly_in_the_second_half(pipe):
    pipe.unet.conv_out.register_forward_hook(lambda _, __, x: torch.cat([x[: len(x) // 2], 1.008 * x[len(x) // 2 :]]))


def counting_calls(pipe):
    calls = []
    pipe.unet.conv_in.register_forward_hook(lambda _, __, x: calls.append(1) or x * (len(calls) < 3))


def offloaded(pipe):
    pipe.unet._hf_hook = object()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (own_loop, "Guided has its own __call__"),
        (own_prompts, "has its own encode_prompt"),
        (other_task, "StableDiffusionImg2ImgPipeline is not diffusers'"),
        (second_half_only, "place in the batch"),
        (slightly_in_the_second_half, "place in the batch"),
        (counting_calls, "on earlier calls"),
        (offloaded, "offloaded"),
        (lambda pipe: pipe.vae.to("meta"), "moves none of your modules"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, pipeline, change, message):
    pipe = pipeline()
    change(pipe)
    with pytest.raises(CCEError, match=message):
        audit("lab", "seven", tmp_path, erased=pipe)


def test_mistakes_in_the_arguments_are_named(tmp_path, pipeline):
    pipe = pipeline()
    for model, options, message in [
        (pipe, {"erased": pipe.unet}, "same modules"),
        (pipe.unet, {}, "whole diffusers pipeline"),
        ("lab", {"erased": pipe.vae}, "needs a UNet2DConditionModel"),
        ("lab", {"erased": pipe.unet.state_dict()}, "changes no tensor"),
        ("lab", {"erased": {"epoch": 3}}, "only tensors"),
        ("lab", {"erased": 3}, "not a int"),
        ("lab", {"erased": pipe, "strength": 0.5}, "run as they are"),
        (pipe, {"dtype": "fp16"}, "casts none"),
        (erased_by_hooks(pipeline()), {"erased": lab.DEMO_ERASURE}, "has a hook"),
    ]:
        with pytest.raises(CCEError, match=message):
            ours(tmp_path, model, **options)
    with pytest.raises(CCEError, match="erase takes paths"):
        erase(pipe, "uce", "seven", tmp_path / "x.safetensors")
