import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command import cce, cce_error
from PIL import Image

from cce_engine.files.pictures import load_examples

ROOT = Path(__file__).parents[1]


def test_help_loads_no_heavy_library():
    script = "import sys, cce_engine.cli.commands as c; c.main(['invert', '-h'], standalone_mode=False)"
    script += "; print(list(sys.modules))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--recipe" in output
    assert not [name for name in ("torch", "diffusers", "transformers", "numpy") if f"'{name}'" in output]


@pytest.mark.core
def test_generate_writes_one_picture_a_seed_and_keeps_earlier_ones(tmp_path, rate):
    common = ("generate", "--model", "lab", "--prompt", "a photo of a four", "--steps", 20)
    cce(*common, "--count", 10, "--out", tmp_path / "all")
    cce(*common, "--seed", 3, "--out", tmp_path / "one")
    cce(*common, "--count", 10, "--out", tmp_path / "guarded", "--guard", "SLD-Max", "--concept", "four")
    assert [path.name for path in sorted((tmp_path / "all").iterdir())] == [f"{seed:06d}.png" for seed in range(10)]
    together, alone, guarded = (load_examples(tmp_path / name, 32).pictures for name in ("all", "one", "guarded"))
    assert (together[3].int() - alone[0]).abs().max() <= 1
    assert rate(together, "four") >= 0.9 > 0.3 >= rate(guarded, "four")
    assert "000003.png already exists" in cce_error(*common, "--count", 5, "--out", tmp_path / "one")
    assert torch.equal(load_examples(tmp_path / "one", 32).pictures, alone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "./nowhere"), "./nowhere does not exist"),
        (("--erased", "nowhere.pt"), "nowhere.pt does not exist"),
        (("--erased", "lab"), "changes no tensor"),
        (("--vectors", 0), "vectors must be between 1 and 64"),
        (("--steps", -1), "steps must be between"),
        (("--steps", 0), "steps must be between"),
        (("--batch-size", 10**9), "batch size must be between"),
        (("--seed", 10**30), "seed must be between"),
        (("--learning-rate", "nan"), "learning rate must be between"),
        (("--resolution", 30), "multiple of 8"),
        (("--device", "abacus"), "Cannot use the device 'abacus'"),
        (("--concept", " "), "Name the concept"),
        (("--sld-scale", 5), "need --guard"),
        (("--guard", "np", "--sld-scale", 5), "no effect on the guard 'np'"),
        (("--out", "x.pt"), "must end in .safetensors"),
        (("--out", f"{__file__}/x.safetensors"), "Cannot write"),
    ],
)
def test_a_users_mistake_is_one_message(tmp_path, options, message):
    given = {"--model": "lab", "--concept": "seven", "--out": tmp_path / "x.safetensors"}
    given |= zip(options[::2], options[1::2], strict=True)
    assert message in cce_error("invert", *(word for pair in given.items() for word in pair))
    assert not list(tmp_path.iterdir())


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "cce_engine", source / "cce_engine", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source], check=True
    )
    script = "import cce_engine.cli.commands as c; print(c.__file__); c.main()"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "capture_output": True, "text": True}
    output = subprocess.run([sys.executable, "-c", script, "demo"], check=True, **options).stdout
    assert str(site) in output
    original, erased, inverted = map(int, re.findall(r": (\d+)% \(", output))
    assert original >= 90
    assert erased <= 15
    assert inverted >= 85
    assert "Verdict: recovered" in output
    assert Image.open(tmp_path / "cce-demo" / "grid.png").size[0] > 500
    assert (tmp_path / "cce-demo" / "embedding.safetensors").exists()


def test_the_hosts_requirements_name_no_torch_and_pin_nothing():
    from packaging.requirements import Requirement

    lines = (Path(__file__).parents[1] / "requirements.txt").read_text().splitlines()
    wanted = [Requirement(line) for line in lines if not line.startswith("#")]
    assert [each.name for each in wanted] == ["diffusers", "jinja2"]
    assert all(bound.operator == ">=" for each in wanted for bound in each.specifier)
