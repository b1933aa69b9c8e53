"""Input that is wrong, or easily taken wrongly, works or is refused with its cause."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
import torch
from command import cce_error

from cce_engine import CCEError, audit, erase, export, generate, inspect, invert, lab, sweep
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


@pytest.mark.core
def test_the_verbs_that_train_work_in_inference_mode(tmp_path):
    with torch.inference_mode():
        embedding = invert("lab", "zero", tmp_path / "x.safetensors", images="lab-zeros", steps=2)
        erasure = erase("lab", "esd-x", "seven", tmp_path / "e.safetensors", steps=2, batch_size=1, sampling_steps=2)
        report = audit("lab", "seven", tmp_path / "audit", erased=lab.DEMO_ERASURE, sampling_steps=5)
    assert embedding.record["result"]["moved"] > 0
    assert inspect(erasure, "lab")["changed"] > 0
    assert report.verdict == "recovered"


WRITERS = {
    "invert": lambda model, erased, out: invert(model, "seven", out, erased=erased, steps=1, overwrite=True),
    "erase": lambda model, erased, out: erase(model, "uce", "seven", out, overwrite=True),
    "export": lambda model, erased, out: export(model, erased, out, overwrite=True),
}


@pytest.mark.parametrize(
    ("verb", "victim"),
    [(verb, victim) for verb in WRITERS for victim in ("file", "folder", "link")]
    + [("invert", "erasure"), ("export", "erasure")],
)
def test_no_verb_overwrites_one_of_its_inputs(tmp_path, verb, victim):
    erased = out = Path(shutil.copy(lab.BUNDLED[lab.DEMO_ERASURE], tmp_path))
    if victim == "file":
        model = out = export("lab", erased, tmp_path / "model.safetensors", strength=-1)
    else:
        model = shutil.copytree(lab.MODEL, tmp_path / "model")
    if victim in ("folder", "link"):
        out = model / "unet" / "diffusion_pytorch_model.safetensors"
    if victim == "link":
        (tmp_path / "link").symlink_to(out.parent)
        out = tmp_path / "link" / out.name
    before = out.read_bytes()
    with pytest.raises(CCEError, match="one of this run's inputs"):
        WRITERS[verb](model, erased, out)
    assert out.read_bytes() == before
