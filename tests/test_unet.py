import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cce_engine.backbones.backbone import Builder
from cce_engine.runtime import convolution

pytestmark = pytest.mark.core


@given(st.integers(1, 2), st.integers(1, 5), st.integers(1, 5), st.integers(0, 1))
def test_a_convolution_before_enlarging_equals_one_after_it(rows, height, width, odd):
    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(3, convolution.WIDE, 3, padding=1), torch.randn(rows, 3, height, width).requires_grad_()
    size = torch.Size([2 * height, 2 * width - odd])
    ours, theirs = convolution.convolve_enlarged(layer, x, size), layer(F.interpolate(x, size))
    assert torch.allclose(ours, theirs, atol=1e-5)
    gradients = (torch.autograd.grad(each.square().mean(), [x, layer.weight, layer.bias]) for each in (ours, theirs))
    assert all(torch.allclose(mine, right, atol=1e-5) for mine, right in zip(*gradients, strict=True))


@given(st.integers(1, 2), st.integers(1, 4), st.integers(1, 5))
def test_winograds_convolution_equals_the_plain_one(rows, pairs, width):
    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(3, 5, 3, padding=1), torch.randn(rows, 3, 2 * pairs, width).requires_grad_()
    ours, theirs = convolution.Winograd.apply(x, layer.weight, layer.bias), layer(x)
    assert torch.allclose(ours, theirs, atol=1e-5)
    assert torch.allclose(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (ours, theirs)), atol=1e-4)


def test_bf16_on_a_cpu_follows_the_fp32_gradient(checkpoint, base):
    noisy = torch.randn(1, 4, 32, 32, generator=torch.Generator().manual_seed(0))

    def gradient(model):
        states = base.text.encode(["a photo of a two"]).clone().requires_grad_()
        return torch.autograd.grad((model.predict_noise(noisy, torch.tensor([700]), states) * noisy).sum(), states)[0]

    reduced, exact = gradient(Builder("cpu", "bf16").build(checkpoint)), gradient(base)
    assert 0 < (reduced - exact).norm() < 0.05 * exact.norm()


@given(
    st.integers(1, 3), st.lists(st.booleans(), min_size=1, max_size=3), st.booleans(), st.integers(2, 7), st.booleans()
)
def test_the_engines_unet_pass_has_diffusers_values_and_gradients(base, rows, shared, one_time, side, recomputes):
    generator = torch.Generator().manual_seed(0)
    noisy = torch.randn(rows, 4, side, side + 1, generator=generator)
    times = torch.randint(1000, (1 if one_time else rows,), generator=generator)
    prompts = [torch.randn(1 if flag else rows, 77, 64, generator=generator).requires_grad_() for flag in shared]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base.unet, "recomputes", recomputes)
        handed_on = {}
        with torch.no_grad():
            base.predict_each(noisy, times, *torch.randn(2, 1, 77, 64), shared=handed_on)
        ours = torch.stack(base.predict_each(noisy, times, *prompts, shared=handed_on))
    theirs = torch.stack([base.unet(noisy, times, prompt.expand(rows, -1, -1)).sample for prompt in prompts])
    assert torch.allclose(ours, theirs, atol=1e-4)
    for mine, exact in zip(
        *(torch.autograd.grad(each.square().sum(), prompts) for each in (ours, theirs)), strict=True
    ):
        assert (mine - exact).norm() < 1e-3 * exact.norm()
