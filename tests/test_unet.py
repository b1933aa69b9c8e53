import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cce_engine.models import attention
from cce_engine.models.model import Builder

pytestmark = pytest.mark.core


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 9), st.integers(1, 400))
def test_blocked_attention_has_sdpas_values_and_gradients(heads, tokens, width, block):
    *inputs, upstream = torch.randn(4, heads, tokens, width, generator=torch.Generator().manual_seed(0))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "BLOCK_VALUES", block)
        outputs = attention.BlockedAttention.apply(*inputs), F.scaled_dot_product_attention(*inputs, scale=1.0)
        ours, theirs = (torch.stack([output, *torch.autograd.grad(output, inputs, upstream)]) for output in outputs)
    assert torch.allclose(ours, theirs, atol=1e-4)


def test_bf16_on_a_cpu_follows_the_fp32_gradient(checkpoint, base, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_VALUES", 2**16)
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
        ours = torch.stack(base.predict_each(noisy, times, *prompts))
    theirs = torch.stack([base.unet(noisy, times, prompt.expand(rows, -1, -1)).sample for prompt in prompts])
    assert torch.allclose(ours, theirs, atol=1e-4)
    for mine, exact in zip(
        *(torch.autograd.grad(each.square().sum(), prompts) for each in (ours, theirs)), strict=True
    ):
        assert (mine - exact).norm() < 1e-3 * exact.norm()
