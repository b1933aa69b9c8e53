"""Devices, without one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cce_engine.runtime.batching import MicroBatcher
from cce_engine.runtime.precision import dtype_name, dtypes_to_try

ROOT = Path(__file__).parents[1]


def run(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def test_everything_runs_on_the_stand_in_accelerator():
    done = run("-m", "pytest", "-q", "--tb=short", "tests/on_device.py", CCE_TEST_DEVICE="standin")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_gpu_command_refuses_to_run_without_cuda():
    done = run("tools/dev.py", "gpu", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot use the device cuda" in done.stderr


@pytest.mark.parametrize(
    ("card", "architecture", "asked", "expected"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", "", "auto", ["fp32"]),
        ("Quadro T1000", "", "fp16", ["fp32"]),
        ("NVIDIA GeForce MX450", "", "bf16", ["bf16", "fp32"]),
        ("NVIDIA RTX A1000", "", "auto", ["fp16", "fp32"]),
        ("Tesla T4", "", "auto", ["fp16", "fp32"]),
        ("AMD Radeon RX 6800", "gfx1030", "bf16", ["fp16", "fp32"]),
        ("Radeon VII", "gfx906:sramecc+:xnack-", "bf16", ["fp16", "fp32"]),
        ("Radeon RX 7900 XTX", "gfx1100", "bf16", ["bf16", "fp16", "fp32"]),
    ],
)
def test_a_card_gets_no_precision_that_is_broken_on_it(card, architecture, asked, expected, monkeypatch, caplog):
    properties = SimpleNamespace(name=card, gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert list(map(dtype_name, dtypes_to_try(asked, torch.device("cuda")))) == expected
    assert ("This card cannot compute in" in caplog.text) == (expected[0] != asked.replace("auto", "fp16"))


def test_a_buffer_that_mps_refuses_is_taken_for_lack_of_memory():
    def work(size):
        if size > 6:
            raise RuntimeError("Invalid buffer size: 6.00 GB")
        return size

    assert MicroBatcher(24).run(work, 24) == 6
