"""Reduced precision must neither change the model under test nor spoil training."""

from dataclasses import replace

import pytest
import torch

from cce_engine.backbones.loader import Loader
from cce_engine.files.tensors import LazyTensor
from cce_engine.runtime.batching import MicroBatcher
from cce_engine.runtime.optimizer import Optimizer
from cce_engine.runtime.precision import dtype_name, dtypes_to_try

EDITED = "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v.weight"


def scaled(checkpoint, name, factor):
    weight = checkpoint.weights[name].read().float() * factor
    return replace(checkpoint, weights={**checkpoint.weights, name: LazyTensor.of(weight)})


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A loader on the CPU that tries a GPU's precisions."""
    monkeypatch.setattr(
        "cce_engine.backbones.loader.dtypes_to_try", lambda name, device: dtypes_to_try(name, torch.device("cuda"))
    )


@pytest.mark.core
@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        ("auto", "cuda", ["fp16", "fp32"]),
        ("auto", "cpu", ["fp32"]),
        ("bf16", "cuda", ["bf16", "fp16", "fp32"]),
        ("bf16", "cpu", ["bf16", "fp32"]),
        ("fp32", "cuda", ["fp32"]),
    ],
)
def test_precisions_are_tried_from_coarse_to_fine(name, device, expected):
    assert list(map(dtype_name, dtypes_to_try(name, torch.device(device)))) == expected


@pytest.mark.parametrize(
    ("asked", "edit", "expected"),
    [
        ("bf16", 0.2, "bf16"),
        ("bf16", 4e-3, "fp16"),
        ("bf16", 1e-4, "fp32"),
        ("auto", 4e-3, "fp16"),
        ("auto", 1e-4, "fp32"),
    ],
)
def test_the_loader_takes_a_precision_that_keeps_the_edit(checkpoint, as_on_a_gpu, caplog, asked, edit, expected):
    loader = Loader("cpu", asked)
    for backbone in (loader.load(scaled(checkpoint, EDITED, 1 + edit), checkpoint), loader.load(checkpoint)):
        assert dtype_name(backbone.dtype) == dtype_name(backbone.denoiser.dtype) == expected
    assert ("Rounding would change the erasure" in caplog.text) == (expected != asked.replace("auto", "fp16"))


@pytest.mark.parametrize(
    ("asked", "factor", "expected"), [("fp16", 1e6, "fp32"), ("fp16", 1, "fp16"), ("bf16", 1e6, "bf16")]
)
def test_the_loader_leaves_a_precision_in_which_the_model_overflows(checkpoint, caplog, asked, factor, expected):
    backbone = Loader("cpu", asked).load(scaled(checkpoint, "unet.conv_in.weight", factor))
    assert dtype_name(backbone.dtype) == dtype_name(backbone.denoiser.dtype) == expected
    assert ("not finite in fp16, so it runs in fp32" in caplog.text) == (expected != asked)


@pytest.fixture(params=["usual", "unfused"])
def either_adam(request, monkeypatch):
    if request.param == "unfused":
        monkeypatch.setattr("cce_engine.runtime.optimizer.has_fused_adam", lambda device: False)


def step(optimizer, factor=1.0):
    optimizer.step(lambda part: (optimizer.parameters[0] * factor).square().sum(), 1, 0.01)


def new_optimizer(dtype=torch.float16, normalise=False):
    return Optimizer([torch.arange(1.0, 4).requires_grad_()], MicroBatcher(1), dtype, normalise, weight_decay=0.1)


@pytest.mark.core
@pytest.mark.usefixtures("either_adam")
def test_an_update_is_torchs_adamw():
    ours, weight = new_optimizer(), torch.arange(1.0, 4).requires_grad_()
    theirs = torch.optim.AdamW([weight], 0.01, weight_decay=0.1)
    for factor in (1, 3, 0.2, 2):
        step(ours, factor)
        weight.grad = 2 * factor**2 * weight.detach()
        theirs.step()
    torch.testing.assert_close(ours.parameters[0], weight)


@pytest.mark.core
@pytest.mark.usefixtures("either_adam")
@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("factor", [1e18, torch.inf, torch.nan], ids=["gradient", "loss", "nan"])
def test_an_overflowed_update_leaves_the_vectors_and_adams_state_untouched(factor, earlier_steps, normalise):
    overflowed, clean = new_optimizer(normalise=normalise), new_optimizer(normalise=normalise)
    for optimizer in (overflowed, clean) * earlier_steps:
        step(optimizer)
    step(overflowed, factor)
    assert torch.equal(overflowed.parameters[0], clean.parameters[0])
    for optimizer in (overflowed, clean):
        step(optimizer)
    torch.testing.assert_close(overflowed.parameters, clean.parameters)
    torch.testing.assert_close(overflowed.adam.state_dict()["state"], clean.adam.state_dict()["state"])


@pytest.mark.core
@pytest.mark.parametrize(("dtype", "full", "cut"), [(torch.float16, 1024, 256), (torch.float32, 1, 1)])
def test_the_loss_scale_falls_at_an_overflow_and_grows_back(dtype, full, cut):
    optimizer = new_optimizer(dtype)
    step(optimizer, torch.inf)
    assert optimizer.loss_scale == cut
    for _ in range(60):
        step(optimizer)
    assert optimizer.loss_scale == full
