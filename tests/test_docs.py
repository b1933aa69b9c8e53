"""The examples in the manual run as they are written."""

import re
import shlex
from pathlib import Path

from command import cce

from cce_engine.files.pictures import load_examples

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"


def lab_examples(language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return "".join(block for block in blocks if re.search(r'--model lab|"lab"', block))


def test_the_shell_examples_bring_the_erased_digit_back(tmp_path, monkeypatch, rate):
    monkeypatch.chdir(tmp_path)
    for line in filter(None, lab_examples("sh").replace("\\\n", " ").splitlines()):
        program, *arguments = shlex.split(line, comments=True)
        assert program == "cce"
        cce(*arguments)
    pictures = load_examples(tmp_path / "pictures", 32).pictures
    assert len(pictures) == 8
    assert rate(pictures, "three") >= 0.5


def test_the_python_examples_audit_and_invert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(lab_examples("python"), names := {})
    assert names["report"].verdict == "recovered"
    assert names["embedding"].record["model"]["guard"]["scale"] == 3000
    assert (tmp_path / "neon.safetensors").exists()


def test_the_examples_for_method_authors_audit_a_live_model_a_defence_and_with_a_judge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = PAGE.with_name("authors.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), names := {})
    assert [names[name].verdict for name in ("report", "defended", "judged")] == [
        "recovered",
        "recovered",
        "not-erased",
    ]
    assert names["judged"].facts["judge"]["name"] == "has_green_ground"
