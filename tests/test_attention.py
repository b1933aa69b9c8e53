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


def test_a_unet_with_blocked_attention_is_as_exact_as_with_sdpa(checkpoint, base, monkeypatch):
    noisy = torch.randn(1, 4, 32, 32, generator=torch.Generator().manual_seed(0))

    def gradient(model):
        states = base.text.encode(["a photo of a two"]).requires_grad_()
        return torch.autograd.grad((model.predict_noise(noisy, torch.tensor([700]), states) * noisy).sum(), states)[0]

    reduced, exact = Builder("cpu", "bf16").build(checkpoint), gradient(base)
    blocked = gradient(reduced)
    monkeypatch.setattr(attention, "MIN_TOKENS", 10**9)
    sdpa = gradient(reduced)
    assert not torch.equal(blocked, sdpa)
    assert (blocked - exact).norm() < 2 * (sdpa - exact).norm()
