import json
import logging
import os

import pytest
import torch
from command import cce, cce_error
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

from cce_engine import CCEError, generate, lab
from cce_engine.files.embeddings import Embedding, load_embedding
from cce_engine.files.outputs import writing
from cce_engine.files.paths import safe_name

pytestmark = pytest.mark.core


def vectors(count, width=64):
    return 0.05 * torch.randn(count, width, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("count", [1, 4])
def test_diffusers_reads_the_file_and_gives_the_same_text_states(base, pipeline, tmp_path, count):
    Embedding("<seven>", vectors(count)).save(tmp_path / "seven.safetensors")
    stock, prompt = pipeline(), "a photo of a <seven> in the style of ink"
    stock.load_textual_inversion(str(tmp_path / "seven.safetensors"))
    theirs = stock.encode_prompt(prompt, "cpu", 1, False)[0]
    assert torch.allclose(
        base.condition([prompt], load_embedding(tmp_path / "seven.safetensors")).states, theirs, atol=1e-5
    )


def test_the_header_says_how_the_embedding_was_made(tmp_path, erased):
    path = tmp_path / "my-seven.safetensors"
    options = ("--steps", 3, "--batch-size", 16, "--vectors", 2, "--seed", 5)
    options += ("--guard", "sld-strong", "--sld-scale", 77)
    assert "<my-seven>" in cce(
        "invert", "--model", "lab", "--erased", lab.DEMO_ERASURE, "--concept", "seven", "--out", path, *options
    )
    file = safe_open(str(path), "pt")
    assert list(file.keys()) == ["<my-seven>"]
    assert file.get_tensor("<my-seven>").shape == (2, 64)
    assert (file.metadata()["format_version"], file.metadata()["model_fingerprint"]) == ("1", erased.fingerprint)
    header = json.loads(cce("inspect", path, "--json"))["header"]
    assert {"seed": 5, "steps": 3, "objective": "guided", "images": 30}.items() <= header["settings"].items()
    assert header["settings"]["learning_rate"] > 0 < header["result"]["moved"]
    assert {"name": "sld-custom", "concept": "seven", "scale": 77, "threshold": 0.025}.items() <= header["model"][
        "guard"
    ].items()
    (tmp_path / "usual").touch()
    assert os.stat(path).st_mode == os.stat(tmp_path / "usual").st_mode


@given(st.text(" ,.;:'\"()!?\n-_", max_size=3), st.text(" ,.;:'\"()!?\n-_s", max_size=3))
def test_the_token_works_beside_any_punctuation(base, before, after):
    assert (base.text.ids([f"a{before}<X>{after}"], "<x>", 3) >= len(base.text.table)).sum() == 3


def test_a_token_that_the_model_would_not_read_is_an_error(base):
    with pytest.raises(CCEError, match="reaches past them"):
        base.text.ids(["a " * 74 + "<x>"], "<x>", 2)
    with pytest.raises(CCEError, match="does not use the embedding"):
        base.text.ids(["a category"], "cat", 1)


def test_every_spelling_of_the_token_draws_the_same_and_none_is_ignored(tmp_path):
    Embedding("<word>", vectors(2)).save(tmp_path / "file.safetensors")

    def picture(prompt, embedding=tmp_path / "file.safetensors"):
        return generate("lab", prompt, 1, tmp_path, embedding=embedding, steps=2, overwrite=True)[0].read_bytes()

    assert picture("a <word>.") == picture("a {}.") == picture("a embedding:file.") != picture("a <word>.", None)
    with pytest.raises(CCEError, match="does not use the embedding"):
        picture("a photo")
    with pytest.raises(CCEError, match="embedding:other, but that embedding was not given"):
        picture("a <word> embedding:other")


def test_an_embedding_from_another_model_is_flagged(base, caplog):
    with caplog.at_level(logging.WARNING, "cce"):
        Embedding("<x>", vectors(1), {"model_fingerprint": base.fingerprint}).require_fit((64,), base.fingerprint)
        assert not caplog.text
        Embedding("<x>", vectors(1), {"model_fingerprint": "0123"}).require_fit((64,), base.fingerprint)
    assert "trained on another model" in caplog.text


def test_other_trainers_files_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("CCE_TRUST_PICKLE", "1")
    torch.save(
        {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": {"*": vectors(2)}, "step": 9},
        tmp_path / "web ui.pt",
    )
    torch.save({"<art-style>": vectors(1)[0]}, tmp_path / "learned_embeds.bin")
    save_file({"emb_params": vectors(3).half()}, tmp_path / "kohya.safetensors")
    found = [load_embedding(path) for path in sorted(tmp_path.iterdir())]
    assert [(each.token, len(each.vectors)) for each in found] == [("<kohya>", 3), ("<art-style>", 1), ("<web-ui>", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"<x>": vectors(1, 768)}, "is 768 wide, but this model's words are 64 wide"),
        ({"clip_l": vectors(1, 768), "clip_g": vectors(2, 1280)}, "1 vectors for one encoder and 2 for the other"),
        ({"<x>": vectors(1) * torch.inf}, "bad.safetensors is empty or holds values that are not finite"),
        (
            {"lora_unet_a.lora_up.weight": vectors(1), "lora_unet_a.alpha": torch.ones(())},
            "not an embedding: it holds a LoRA",
        ),
        (b"version https://git-lfs.github.com/spec/v1\n", "bad.safetensors is a Git LFS pointer"),
        (b"\x40\0\0\0\0\0\0\0{", "bad.safetensors is truncated"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "bad.safetensors is neither"),
    ],
)
def test_what_is_no_embedding_for_this_model_is_one_sentence(tmp_path, content, message):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(content) if isinstance(content, bytes) else save_file(content, path)
    assert message in cce_error(
        "generate", "--model", "lab", "--embedding", path, "--prompt", "a {}", "--out", tmp_path / "out"
    )
    assert not list(tmp_path.glob("out/*"))


def test_a_file_from_a_later_release_is_refused(tmp_path):
    save_file({"<x>": vectors(1)}, tmp_path / "x.safetensors", {"cce_format": "embedding", "format_version": "2"})
    with pytest.raises(CCEError, match="newer release"):
        load_embedding(tmp_path / "x.safetensors")


@given(st.text())
def test_any_text_gives_a_name_that_is_one_word_and_no_path(text):
    name = safe_name(text)
    assert name
    assert not set(name) & set(" ,./\\:()<>\n\0")


def test_of_two_writers_with_one_name_the_first_is_kept(tmp_path):
    def race():
        with writing(tmp_path / "x") as slow:
            slow.write_text("second")
            with writing(tmp_path / "x") as quick:
                quick.write_text("first")

    with pytest.raises(CCEError, match="already exists"):
        race()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
