"""How the web UI runs the command and shows its results. This needs no host."""

import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from markupsafe import escape

from cce_engine import CCEError, lab
from cce_engine.files.embeddings import Embedding
from cce_engine.files.reading import read_json
from cce_webui import packages, panel
from cce_webui.embeddings import cautions, offer
from cce_webui.form import in_tab_words
from cce_webui.job import PYTHON_VARIABLE, Cancelled, Job, command_line, device_options

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)


def inverting(tmp_path, **changes):
    return {"model": "lab", "concept": "seven", "images": lab.ZEROS, "out": tmp_path / "x.safetensors"} | changes


def test_an_audit_arrives_with_its_pictures_and_text_stays_text(tmp_path):
    job, aliases = Job(), ["--overwrite; $(touch no) \"七\" 'x'", "<i>hook</i>"]
    options = {"model": "lab", "erased": lab.DEMO_ERASURE, "concept": "three", "guard": None}  # needs no search
    job.run("audit", options | {"alias": aliases, "out": tmp_path})
    facts = read_json(tmp_path / "report.json")
    assert shlex.join(["--alias", aliases[0], "--alias", aliases[1]]) in facts["command"]

    running = panel.render("Audit", {"Concept": aliases[1]}, job, None)
    assert "of the whole task is done" in running
    assert f"Not a result. A picture from the step “{job.preview['phase']}”" in running
    assert "<i>" not in running

    facts["prompt"] = aliases[1]
    shown = panel.render("Audit", {}, job, panel.Outcome([], panel.Audit(facts, job.result, "")))
    assert job.preview["url"] not in shown
    level = facts["levels"][0]
    picture = job.result[level["arm"]][0]["url"]
    parts = [facts["answer"], facts["reason"], aliases[1], level["who"], picture, facts["advice"], "Erasure lab"]
    places = [shown.index(escape(part)) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("device", "dtype", "flags"),
    [
        ("cuda:1", torch.float32, "--device=cuda:1 --dtype=fp32"),
        ("mps", torch.float16, "--device=mps --dtype=auto"),
        ("cuda", torch.bfloat16, "--device=cuda --dtype=bf16"),
        ("xpu:0", torch.float32, "--device=cpu --dtype=fp32"),
    ],
)
def test_the_child_gets_the_hosts_device_and_precision(device, dtype, flags):
    assert command_line("check", device_options(torch.device(device), dtype))[-2:] == flags.split()


def test_messages_name_fields_and_uploads(tmp_path):
    assert in_tab_words("Give them with --images.") == "Give them with the field “Example pictures”."
    assert in_tab_words(f"Cannot read {tmp_path / 'a.png'}.", tmp_path) == "Cannot read a.png."
    assert "tick “I trust" in in_tab_words("Use torch 2.10 or newer, or set CCE_TRUST_PICKLE=1 if you trust the file.")


def test_only_a_word_that_the_host_can_use_is_offered_and_its_pictures_get_a_caution(tmp_path):
    folder, record = tmp_path / "embeddings", {"model": {"name": "sd + esd", "guard": {"name": "np"}}}
    Embedding("<x>", torch.ones(1, 64)).save(tmp_path / "small")
    Embedding("<x>", torch.ones(1, 768)).save(tmp_path / "plain")
    Embedding("<x>", torch.ones(2, 2048), record, 768).save(tmp_path / "erased")
    words = [offer(tmp_path / name, folder, "cce-x") for name in ("small", "plain", "erased")]
    assert words == [None, "cce-x", "cce-x_2"]
    assert list(cautions(["a cce-x, cce-x_23"], folder, "sd")) == []
    erasure, guard = cautions(["a house", "(CCE-x_2:1.1)"], folder, "sd")
    assert "learned on the erased model sd + esd. These pictures come from sd, and show no recovery" in erasure
    assert guard.endswith("learned with, np.")


def test_a_failure_comes_back_as_its_message(tmp_path):
    with pytest.raises(CCEError, match=r"^Invalid value for '--kind'"):
        Job().run("invert", inverting(tmp_path, kind="smell"))


def test_cancel_leaves_no_process_and_no_file(tmp_path):
    job = Job()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(job.run, "invert", inverting(tmp_path, steps=100_000))
        while job.progress.get("phase") != "Inverting" and not running.done():
            time.sleep(0.05)
        job.cancel()
        assert job.process.poll() is not None
        assert isinstance(running.exception(), Cancelled)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(Cancelled):  # and one that comes before the start counts too
        job.run("invert", inverting(tmp_path))


def test_the_child_ends_when_its_host_has_gone(tmp_path):
    child = subprocess.Popen(command_line("invert", inverting(tmp_path, steps=100_000)), stdout=subprocess.PIPE)
    assert child.stdout.readline().startswith(b'{"progress":')
    child.stdout.close()
    assert child.wait(120) != 0
    assert list(tmp_path.iterdir()) == []


def test_missing_packages_are_named_and_other_hosts_get_none(monkeypatch, tmp_path):
    monkeypatch.delenv(PYTHON_VARIABLE)
    monkeypatch.setattr(packages, "ROOT", tmp_path)
    with pytest.raises(CCEError, match=r"private packages are missing.*install\.py\" --webui"):
        command_line("invert", {})
    (tmp_path / "install.py").write_bytes(packages.PINS.parents[1].joinpath("install.py").read_bytes())
    (tmp_path / "launch.py").touch()  # some other program's
    assert subprocess.run([sys.executable, "install.py"], cwd=tmp_path, capture_output=True, check=True).stdout == b""


def test_what_the_web_uis_own_process_imports_needs_no_diffusers():
    script = """
import runpy, sys
from unittest.mock import MagicMock

sys.modules |= {"gradio": MagicMock(), "modules": MagicMock(**{"scripts.Script": object}), "diffusers": None}
extension = runpy.run_path("scripts/cce_extension.py")
print(extension["chosen_guard"]("sld-max", "a church").name, extension["guarding"].HostedGuidance.__name__)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=packages.ROOT, capture_output=True, text=True)
    assert result.stdout.split() == ["sld-max", "HostedGuidance"], result.stderr
