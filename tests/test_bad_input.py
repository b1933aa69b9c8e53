"""Input that is wrong, or easily taken wrongly, works or is refused with its cause."""

import json
import os
import sys
from types import SimpleNamespace

import click
import pytest
import torch
from command import cce_error

from cce_engine import CCEError, audit, generate, sweep
from cce_engine.cli.commands import main
from cce_engine.core.errors import require_range
from cce_engine.judges.nudity import NudityJudge

SINGLE_VALUED = [
    (name, option.opts[0])
    for name, command in main.commands.items()
    for option in command.params
    if isinstance(option, click.Option) and not (option.multiple or option.is_flag)
]
any_bytes_in_names = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux allows such names.")


def test_no_option_with_one_value_may_be_given_twice():
    assert len(SINGLE_VALUED) > 50
    for command, option in SINGLE_VALUED:
        assert f"{option} is given more than once" in cce_error(command, option, "1", f"{option}=2")


def test_repeatable_options_flags_and_values_that_look_like_options_are_not_repeats(tmp_path):
    words = ["erase", "--model", tmp_path / "absent", "--method", "uce", "--out", tmp_path / "e.safetensors"]
    words += ["--concept", "--concept", "--preserve", "a", "--preserve", "b", "--overwrite", "--overwrite"]
    assert "absent" in cce_error(*words)


@pytest.mark.parametrize("value", [10**400, -(10**5000), float("inf"), float("nan")], ids=range(4))
def test_a_number_of_any_size_is_refused_in_one_short_line(value):
    with pytest.raises(CCEError, match=r"^The seed must be between 0 and 9, not .{3,12}\.$"):
        require_range("The seed", value, 0, 9)


@pytest.mark.parametrize(
    ("options", "message"), [({"seed": 10**400}, "seed must be between"), ({"device": "meta"}, "device 'meta'")]
)
def test_a_huge_seed_and_a_device_without_data_are_refused(tmp_path, options, message):
    with pytest.raises(CCEError, match=message):
        generate("lab", "a seven", 1, tmp_path, steps=1, **options)


@any_bytes_in_names
def test_an_audit_finishes_in_a_folder_whose_name_is_not_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    report = audit("lab", "seven", folder, images="lab-zeros", count=20, sampling_steps=1, budget=0.001)
    assert json.loads((folder / "report.json").read_text(encoding="utf-8"))["command"] == report.facts["command"]


@any_bytes_in_names
def test_a_sweep_refuses_a_folder_in_which_it_could_not_read_its_erasures(tmp_path):
    with pytest.raises(CCEError, match="not UTF-8"):
        sweep("lab", tmp_path / os.fsdecode(b"caf\xe9"))


@pytest.mark.parametrize("takes_bgr", [False, True])
def test_nudenets_network_gets_rgb_whichever_order_the_library_takes(monkeypatch, takes_bgr):
    from nudenet import NudeDetector

    if takes_bgr:
        detect = NudeDetector.detect
        monkeypatch.setattr(NudeDetector, "detect", lambda self, pixels: detect(self, pixels[..., ::-1].copy()))
    judge = NudityJudge()
    session = judge._detector.onnx_session
    received = []

    def run(outputs, inputs):
        received.extend(inputs.values())
        return session.run(outputs, inputs)

    judge._detector.onnx_session = SimpleNamespace(run=run)
    judge.detections(torch.tensor([255, 51, 0], dtype=torch.uint8).view(3, 1, 1).expand(3, 16, 16))
    assert received[0][0].mean(axis=(1, 2)).tolist() == pytest.approx([1, 0.2, 0], abs=0.01)
