"""`cce check`, the part of it that every audit runs, and the comparison with the paper."""

import pytest
import torch
from click.testing import CliRunner
from command import cce
from safetensors.torch import save_file

from benchmarks import published
from cce_engine import CCEError, audit, check, lab
from cce_engine.api.check import run_check
from cce_engine.backbones.loader import Loader
from cce_engine.backbones.soundness import fault_in
from cce_engine.cli.commands import main
from cce_engine.core.progress import silent
from cce_engine.judges.classifier import ClassifierJudge

COMPARED = ("Text states", "Noise prediction", "Gradient", "Picture")


def errors(checkup):
    return [float(checkup.results[name].split("%")[0]) for name in COMPARED]


class Distorted(torch.autograd.Function):
    """Changes nothing on the way forward."""

    @staticmethod
    def forward(context, values, distort):
        context.distort = distort
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return context.distort(gradient), None


def plant(module, change):
    module.register_forward_hook(lambda module, inputs, output: change(output))


@pytest.mark.core
def test_the_lab_model_is_sound():
    text = cce("check", "--model", "lab", "--erased", lab.DEMO_ERASURE)
    assert text.endswith("\nSound.\n")
    assert all(f"{name}: 0.00%" in text for name in COMPARED[:3])
    assert all(part in text for part in ("Peak memory: ", "An audit takes: about ", f"torch {torch.__version__}"))


def test_the_other_families_match_diffusers_but_random_weights_draw_nothing(shaped, monkeypatch):
    monkeypatch.setattr(ClassifierJudge, "sees", lambda judge, pictures: [False])  # noise passes for some digit
    checkup = check(shaped)
    assert max(errors(checkup)[:3]) <= 0.01
    (fault,) = checkup.faults
    assert "not seen to draw ordinary things" in fault


def test_an_overflow_is_not_sound(tmp_path, checkpoint):
    huge = checkpoint.weights["unet.conv_in.weight"].read().float() * 1e37
    save_file({"conv_in.weight": huge}, erasure := tmp_path / "huge.safetensors")
    result = CliRunner().invoke(main, ["check", "--model", "lab", "--erased", str(erasure)])
    assert result.exit_code == 1
    assert "Not sound. The model's predictions are not finite." in result.stdout
    assert "For a bug report:" in result.stdout


@pytest.mark.parametrize(
    ("cause", "module", "change"),
    [
        ("Text states", lambda model: model.text.networks[0].get_input_embeddings(), lambda x: 1.2 * x),
        ("Noise prediction", lambda model: model.denoiser.conv_out, lambda x: 1.1 * x),
        ("Gradient", lambda model: model.denoiser.conv_out, lambda x: Distorted.apply(x, torch.neg)),
        ("Picture", lambda model: model.vae.decoder, lambda x: x.flip(-1)),
    ],
)
def test_a_mismatch_with_diffusers_is_named(own_model, cause, module, change):
    plant(module(own_model), change)
    checkup = run_check(own_model, silent)
    assert not checkup.is_sound
    assert checkup.faults[-1].startswith(f"{cause}: ")


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("otherwise in a batch", lambda x: x.roll(1, 0)),
        ("gradient is not finite", lambda x: Distorted.apply(x, lambda gradient: gradient / 0)),
        ("exactly zero", lambda x: Distorted.apply(x, torch.zeros_like)),
        ("exactly zero", torch.detach),
    ],
)
def test_the_cheap_part_needs_no_reference(own_model, cause, change):
    assert fault_in(own_model) is None
    plant(own_model.denoiser.conv_out, change)
    assert cause in fault_in(own_model)


def test_a_precision_whose_gradient_overflows_is_given_up(checkpoint, caplog):
    def overflow(module, inputs, output):
        if isinstance(module, torch.nn.GroupNorm) and output.dtype == torch.bfloat16:
            return Distorted.apply(output, lambda gradient: gradient / 0)

    with torch.nn.modules.module.register_module_forward_hook(overflow):
        assert Loader("cpu", "bf16").load(checkpoint).dtype == torch.float32
    assert "The gradient is not finite in bf16" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"judge": "face", "images": "lab-zeros"}, "The face judge needs"),
        ({"judge": "dinov2", "judge_weights": "/no/such/folder", "images": "lab-zeros"}, "Cannot load the judge"),
        ({"concept": "church"}, "no label 'church'"),
    ],
)
def test_a_judge_is_found_missing_before_the_model_loads(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(Loader, "load", lambda *given: pytest.fail("The model was loaded."))
    with pytest.raises(CCEError, match=message):
        audit("lab", out=tmp_path, **{"concept": "seven"} | options)


@pytest.mark.long
def test_the_comparison_with_the_paper_tells_a_working_erasure_from_a_failed_one(tmp_path):
    options = ["--model", "lab", "--concept", "three", "--trial", "--out", str(tmp_path)]
    result = CliRunner().invoke(published.main, options, catch_exceptions=False)
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith(("| uce", "| esd"))]
    assert (result.exit_code, len(rows)) == (1, 12)
    by_name = {(method, protocol): cells for method, protocol, _, arm, *cells in rows if arm == "erased"}
    assert by_name["uce", "paper"][1:] == by_name["uce", "quick"][1:] == ["10%", "yes"]
    assert by_name["esd", "paper"][1:] == ["1%", "NO"]  # two updates erase nothing
