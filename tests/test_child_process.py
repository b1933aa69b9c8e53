"""How the web UI runs the command. This needs no host."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cce_engine import CCEError, lab
from cce_engine.files.embeddings import load_embedding
from cce_webui import packages
from cce_webui.job import PYTHON_VARIABLE, Cancelled, Job, command_line

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)


def inverting(tmp_path, **changes):
    return {"model": "lab", "concept": "seven", "images": lab.ZEROS, "out": tmp_path / "x.safetensors"} | changes


def test_progress_previews_and_messages_arrive_and_text_stays_text(tmp_path):
    job, concept = Job(), "--overwrite; $(touch no) \"七\" 'x'"
    job.run("invert", inverting(tmp_path, concept=concept, erased=lab.DEMO_ERASURE, steps=20, guard=None))
    assert (job.progress["phase"], job.progress["done"], job.progress["total"]) == ("Inverting", 20, 20)
    assert job.progress["loss"] > 0
    assert job.preview.startswith("data:image/jpeg;base64,/9j/")
    assert any(line.startswith("Erasure lab-esd-seven") for line in job.lines)
    assert load_embedding(tmp_path / "x.safetensors").record["concept"]["name"] == concept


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
