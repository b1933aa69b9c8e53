"""The UNet as the engine runs it: diffusers' own modules, with faster convolutions on a CPU."""

import copy
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
from backbones import draw
from diffusers import UNet2DConditionModel
from diffusers.models.upsampling import Upsample2D
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cce_engine import lab, make_guard
from cce_engine.api.erase import run_eraser
from cce_engine.backbones.backbone import Backbone
from cce_engine.backbones.conditioning import Conditioning
from cce_engine.backbones.loader import Loader
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.erasers.methods import Eraser
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.runtime.cpu_layers import WIDE, FastConv2d, FastUpsample, UpsamplingConv2d, Winograd, use_cpu_layers
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline
from cce_engine.weights.checkpoint import open_checkpoint

pytestmark = pytest.mark.core
SEVEN = Concept("seven")


def assert_same_layer(stock, x, is_trained, *arguments):
    """In values and gradients."""
    fast = copy.deepcopy(stock.requires_grad_(is_trained))
    use_cpu_layers(fast)
    assert type(fast) is not type(stock)
    ours, theirs = (layer(x.requires_grad_(), *arguments) for layer in (fast, stock))
    assert ours.shape == theirs.shape
    assert torch.allclose(ours, theirs, atol=1e-5)
    direction = torch.randn_like(theirs)
    gradients = (
        torch.autograd.grad(output, [x, *(layer.parameters() if is_trained else ())], direction)
        for layer, output in ((fast, ours), (stock, theirs))
    )
    for mine, exact in zip(*gradients, strict=True):
        assert (mine - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (4, 4), (5, 3), (2, 65), (12, 13), (13, 12), (19, 17)], ids=str)
def test_the_cpu_convolution_equals_torchs(size, stride, is_trained):
    torch.manual_seed(0)
    assert_same_layer(nn.Conv2d(3, WIDE, 3, stride, 1), torch.randn(2, 3, *size), is_trained)


@given(st.integers(1, 2), st.integers(1, 7), st.integers(1, 7), st.sampled_from([None, (0, 1), (1, 0)]), st.booleans())
def test_the_cpu_upsampler_equals_diffusers(batch_size, height, width, shortfall, is_trained):
    torch.manual_seed(0)
    size = shortfall and torch.Size([2 * height - shortfall[0], 2 * width - shortfall[1]])
    layer = Upsample2D(3, use_conv=True, out_channels=WIDE)
    assert_same_layer(layer, torch.randn(batch_size, 3, height, width), is_trained, size)


@given(st.integers(1, 2), st.integers(1, 4), st.integers(1, 5))
def test_winograds_convolution_equals_the_plain_one(batch_size, pairs, width):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(3, 5, 3, padding=1), torch.randn(batch_size, 3, 2 * pairs, width).requires_grad_()
    ours, theirs = Winograd.apply(x, layer.weight, layer.bias), layer(x)
    assert torch.allclose(ours, theirs, atol=1e-5)
    assert torch.allclose(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (ours, theirs)), atol=1e-4)


def test_bf16_on_a_cpu_follows_the_fp32_gradient(checkpoint, base):
    noisy = torch.randn(1, 4, 32, 32, generator=torch.Generator().manual_seed(0))

    def gradient(backbone):
        conditioning = base.condition(["a photo of a two"])
        states = conditioning.states.requires_grad_()
        noise = backbone.predict(noisy, backbone.process.times([700]), conditioning)
        return torch.autograd.grad((noise * noisy).sum(), states)[0]

    reduced, exact = gradient(Loader("cpu", "bf16").load(checkpoint)), gradient(base)
    assert 0 < (reduced - exact).norm() < 0.05 * exact.norm()


def assert_same_passes(backbone, stock, noisy, timesteps, prompts):
    ids = backbone.text.ids([""])
    conditionings = [Conditioning(ids.expand(len(states), -1), states) for states in prompts]
    ours = torch.stack(backbone.predict_each(noisy, backbone.process.times(timesteps.tolist()), *conditionings))
    theirs = torch.stack([stock(noisy, timesteps, states.expand(len(noisy), -1, -1)).sample for states in prompts])
    assert torch.allclose(ours, theirs, atol=1e-4)
    gradients = (torch.autograd.grad(each.square().sum(), prompts) for each in (ours, theirs))
    for mine, exact in zip(*gradients, strict=True):
        assert (mine - exact).norm() < 1e-3 * exact.norm()


@pytest.fixture(scope="module")
def checkpointed(base):
    backbone = base.with_own_modules()
    backbone._checkpoint_gradients()
    return backbone


@given(
    st.integers(1, 3), st.lists(st.booleans(), min_size=1, max_size=3), st.booleans(), st.integers(2, 7), st.booleans()
)
def test_a_batched_pass_has_diffusers_values_and_gradients(
    base, checkpointed, batch_size, shared, one_time, side, is_checkpointed
):
    generator = torch.Generator().manual_seed(0)
    noisy = torch.randn(batch_size, 4, side, side + 1, generator=generator)
    timesteps = torch.randint(1000, (1 if one_time else batch_size,), generator=generator)
    prompts = [torch.randn(1 if flag else batch_size, 77, 64, generator=generator).requires_grad_() for flag in shared]
    assert_same_passes(checkpointed if is_checkpointed else base, base.denoiser, noisy, timesteps, prompts)


@pytest.fixture(scope="module")
def wide_unet():
    torch.manual_seed(0)
    return UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(32, WIDE),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
    ).requires_grad_(False)


@pytest.fixture(scope="module")
def wide_checkpoint(wide_unet, tmp_path_factory):
    folder = shutil.copytree(lab.MODEL, tmp_path_factory.mktemp("wide") / "model")
    wide_unet.save_pretrained(folder / "unet")
    return open_checkpoint(folder)


@pytest.fixture
def wide(wide_checkpoint):
    backbone = Loader("cpu").load(wide_checkpoint).with_own_modules()  # older diffusers has one SiLU for all models
    assert {FastConv2d, FastUpsample, UpsamplingConv2d} <= set(map(type, backbone.denoiser.modules()))
    return backbone


@pytest.mark.parametrize("size", [(4, 4), (7, 5), (16, 16)], ids=str)
def test_a_unet_with_cpu_layers_has_diffusers_values_and_gradients(wide, wide_unet, size):
    torch.manual_seed(0)
    prompts = [torch.randn(1, 77, 64).requires_grad_() for _ in range(2)]
    assert_same_passes(wide, wide_unet, torch.randn(2, 4, *size), torch.tensor([900, 40]), prompts)


def count_calls(unet):
    calls = Counter()
    for name, module in unet.named_modules():
        module.register_forward_hook(lambda *given, name=name: calls.update([name]))
    return calls


def train(backbone, dataset, objective="auto", defence=NO_DEFENCE):
    settings = Settings(steps=1, batch_size=1, objective=objective)
    Trainer(Pipeline(backbone, defence=defence), dataset, SEVEN, settings).run()


def erase(backbone, method):
    run_eraser(Eraser(method, **Eraser(method).smallest(), sampling_steps=2), backbone, {SEVEN: None}, silent)


WORK = {
    "sampling": lambda backbone, _: draw(backbone, "a seven", [0, 1], steps=2),
    "guarded sampling": lambda backbone, _: draw(backbone, "a", [0], steps=2, defence=make_guard("sld-max", "seven")),
    "textual inversion": train,
    "guided training": partial(train, defence=make_guard("np", "seven")),
    "trajectory training": partial(train, objective="path"),
    "esd": lambda backbone, _: erase(backbone, "esd-u"),
    "fmn": lambda backbone, _: erase(backbone, "fmn"),
    "ac": lambda backbone, _: erase(backbone, "ac"),
    "sa": lambda backbone, _: erase(backbone, "sa"),
}


@pytest.mark.parametrize("work", WORK)
def test_a_hook_on_any_module_sees_every_pass(wide, wide_unet, encoded_sevens, monkeypatch, work):
    stock = copy.deepcopy(wide_unet)
    in_one_pass, calls, passes = count_calls(stock), count_calls(wide.denoiser), []
    stock(torch.zeros(1, 4, 4, 4), 0, torch.zeros(1, 77, 64))
    real = Backbone.predict
    monkeypatch.setattr(Backbone, "predict", lambda *given: passes.append(1) or real(*given))
    WORK[work](wide, encoded_sevens)
    assert passes
    assert calls == {name: count * len(passes) for name, count in in_one_pass.items()}


def test_a_hook_that_changes_any_output_changes_the_prediction(wide):
    def disturbed(module, inputs, output):
        if isinstance(output, torch.Tensor):
            tensor_modules.add(module)
            return output + torch.randn_like(output)

    noisy, t, conditioning = wide.starting_noise([0]), wide.process.times([500]), wide.condition(["a seven"])
    plain, tensor_modules = wide.predict(noisy, t, conditioning), set()
    for name, module in wide.denoiser.named_modules():
        with module.register_forward_hook(disturbed):
            assert torch.equal(wide.predict(noisy, t, conditioning), plain) == (module not in tensor_modules), name
    assert {FastConv2d, FastUpsample, UpsamplingConv2d, nn.Linear} <= set(map(type, tensor_modules))
