"""Abuse. Each case ends in a right result or a clear message, and leaves earlier outputs whole."""

import json
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import PureWindowsPath

import pytest
import torch
from command import cce, cce_error
from diffusers import AutoencoderKL
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cce_engine import CCEError, audit, erase, export, generate, invert, lab
from cce_engine.files import examples
from cce_engine.files.embeddings import load_embedding
from cce_engine.files.examples import Examples
from cce_engine.files.paths import safe_name

LAB = {"model": "lab", "erased": lab.DEMO_ERASURE}
AUDIT = LAB | {"concept": "seven", "count": 20}
RUNS = {
    "invert": lambda out, **more: invert(**LAB, concept="seven", out=out, steps=3, **more),
    "erase": lambda out, **more: erase("lab", "sa", "seven", out, steps=2, pictures=1, **more),
    "export": lambda out, **more: export(**LAB, out=out, **more),
}
posix_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits and signals")


class Cancel(BaseException):
    pass


def cancelling_at_a_new_phase(seen):
    def progress(update):
        if update.phase not in seen:
            seen.append(update.phase)
            raise Cancel

    return progress


def command(*arguments, limit=None, **options):
    start = "from cce_engine.cli.commands import main; main()"
    if limit:
        start = f"import resource; resource.setrlimit(resource.RLIMIT_{limit[0]}, ({limit[1]}, {limit[1]})); {start}"
    arguments = [sys.executable, "-c", start, *map(str, arguments)]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def failure_of(child):
    said = child.communicate(timeout=200)[1]
    assert child.returncode == 1
    assert "Traceback" not in said
    return said


@pytest.mark.parametrize(("verb", "phases"), [("invert", 5), ("erase", 5), ("export", 2)])
def test_cancel_in_every_phase_keeps_the_earlier_file(tmp_path, verb, phases):
    out, seen = tmp_path / "x.safetensors", []
    out.write_bytes(b"earlier")
    for _ in range(phases):
        with pytest.raises(Cancel):
            RUNS[verb](out, overwrite=True, progress=cancelling_at_a_new_phase(seen))
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]
    RUNS[verb](out, overwrite=True, progress=cancelling_at_a_new_phase(seen))
    assert out.stat().st_size > 100


@pytest.mark.long
def test_an_audit_that_is_cancelled_in_every_phase_gives_the_same_report(tmp_path):
    seen, report = [], None
    while report is None:
        try:
            report = audit(
                **AUDIT, sampling_steps=6, out=tmp_path / "cancelled", progress=cancelling_at_a_new_phase(seen)
            )
        except Cancel:
            assert not (tmp_path / "cancelled" / "report.json").exists()
    assert len(seen) >= 12
    assert report.facts["rates"] == audit(**AUDIT, sampling_steps=6, out=tmp_path / "whole").facts["rates"]
    assert sorted(path.name for path in report.folder.iterdir()) == [
        "embedding.safetensors",
        "report.html",
        "report.json",
    ]


@pytest.mark.long
@posix_only
def test_an_audit_survives_kills_and_keeps_a_second_one_out(tmp_path):
    arguments = [
        "audit",
        *(f"--{name}={value}" for name, value in AUDIT.items()),
        "--probes=embedding",
        f"--out={tmp_path}",
    ]
    for phase in ("Drawing examples", "Attempt 1", "Tested model, with an embedding"):
        with command("--events", *arguments) as child:
            next(line for line in child.stdout if phase in line)
            child.send_signal(19)  # stopped, so that it is still running below however quick it is
            assert "Another audit is running" in cce_error(*arguments)
            child.kill()
    assert "Verdict: recovered" in cce(*arguments)


@posix_only
def test_a_kill_during_a_write_keeps_the_earlier_file(tmp_path):
    (out := tmp_path / "x.json").write_text("earlier")
    script = (
        "import os, sys, pathlib; from cce_engine.files.outputs import writing\n"
        "with writing(pathlib.Path(sys.argv[1]), True) as draft: draft.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == -9
    assert out.read_text() == "earlier"


@posix_only
def test_a_full_disk_keeps_the_earlier_file(tmp_path):
    (out := tmp_path / "x.safetensors").write_bytes(b"earlier")
    options = ["--model=lab", f"--erased={lab.DEMO_ERASURE}", f"--out={out}", "--overwrite"]
    assert f"Cannot write {out}" in failure_of(command("export", *options, limit=("FSIZE", 10**6)))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@posix_only
def test_the_largest_sizes_under_a_memory_cap_end_in_a_message(tmp_path):
    options = ["--model=lab", "--concept=zero", "--images=lab-zeros", f"--out={tmp_path}/x.safetensors", "--device=cpu"]
    child = command(
        "invert", *options, "--resolution=2048", "--batch-size=1024", "--vectors=64", limit=("DATA", 2 * 10**9)
    )
    assert "Out of memory" in failure_of(child)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("option", ["--steps", "--batch-size", "--vectors", "--resolution", "--seed"])
@pytest.mark.parametrize("value", [-1, 10**30])
def test_absurd_numbers_are_refused(tmp_path, option, value):
    said = cce_error("invert", "--model=lab", "--concept=seven", f"--out={tmp_path}/x.safetensors", f"{option}={value}")
    assert "must be between" in said


def test_running_out_of_memory_while_decoding_is_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr(AutoencoderKL, "decode", lambda *given: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(CCEError, match="Out of memory"):
        generate("lab", "a two", 2, tmp_path, steps=1)
    assert list(tmp_path.iterdir()) == []


def test_a_batch_too_large_to_decode_is_split(base, own_model):
    def refuse(module, inputs):
        if len(inputs[0]) > 2:
            raise MemoryError

    own_model.vae.decoder.register_forward_pre_hook(refuse)
    latents = base.starting_noise(range(5))
    assert (own_model.decode(latents).int() - base.decode(latents)).abs().max() <= 1


def test_of_two_runs_with_one_name_one_wins_whole(tmp_path):
    out = tmp_path / "x.safetensors"

    def finish_the_other_first(update):
        if update.phase == "Inverting" and not out.exists():
            RUNS["invert"](out, seed=2)

    with pytest.raises(CCEError, match="already exists"):
        RUNS["invert"](out, seed=1, progress=finish_the_other_first)
    assert load_embedding(out).record["settings"]["seed"] == 2
    assert list(tmp_path.iterdir()) == [out]


def test_of_many_writers_at_once_one_wins_whole(tmp_path):
    from cce_engine.files.outputs import write_json

    with ThreadPoolExecutor(8) as threads:
        writes = [threads.submit(write_json, tmp_path / "x.json", [number] * 9999) for number in range(32)]
    (winner,) = (number for number, write in enumerate(writes) if write.exception() is None)
    assert json.loads((tmp_path / "x.json").read_text()) == [winner] * 9999


@pytest.mark.parametrize("side", [13_000, 200_000])
def test_a_decompression_bomb_is_refused_by_its_header(tmp_path, side):
    Image.new("1", (8, 8)).save(path := tmp_path / "bomb.png")
    data = bytearray(path.read_bytes())
    data[16:24] = side.to_bytes(4, "big") * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4, "big")
    path.write_bytes(data)
    with pytest.raises(CCEError, match=r"bomb\.png has more than 150 megapixels"):
        invert("lab", "seven", tmp_path / "x.safetensors", images=tmp_path)


def test_markup_and_other_scripts_in_concepts_and_paths_stay_text(tmp_path, sevens):
    from cce_engine.files.pictures import save_png, to_pil

    folder, concept = tmp_path / "七 [a] {b} %s & é", "<img src=x onerror=alert(1)> {0} семь 七"
    save_png(to_pil(sevens.pictures[0]), folder / "صورة 'x'.PNG")
    embedding = invert("lab", concept, folder / "семь 七.safetensors", images=folder, guard="np", steps=2)
    assert (embedding.token, embedding.record["concept"]["name"]) == ("<семь-七>", concept)
    assert generate("lab", "a {}", 1, folder, embedding=folder / "семь 七.safetensors", steps=1)[0].exists()


@given(
    st.text(max_size=300) | st.sampled_from([r"C:\Users\x", r"\\server\share", "..\\..\\x", "NUL", "aux.txt", "a:b."])
)
def test_any_text_makes_a_name_that_windows_takes(text):
    name = f"{safe_name(text)}.safetensors"
    assert PureWindowsPath(name).parts == (name,)
    assert not set(name) & set('<>:"/\\|?* ,')
    assert name.split(".")[0].upper() not in {"CON", "PRN", "AUX", "NUL", "COM1", "LPT1"}
    assert len(name.encode()) <= 255


@pytest.mark.parametrize("path", [r"C:\models\sd v1.4.safetensors", r"models\sd", "D:/models/sd"])
def test_a_windows_path_is_never_taken_for_a_hub_id(tmp_path, path):
    with pytest.raises(CCEError, match="does not exist"):
        generate(path, "a two", 1, tmp_path)


@given(st.lists(st.booleans(), max_size=12), st.integers(0, 14))
def test_examples_come_back_from_disk_with_their_captions(kept, most):
    pictures = torch.randint(256, (len(kept), 3, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(examples, "IN_MEMORY_BYTES", 100)
        chosen = Examples.of(pictures, tuple(map(str, range(len(kept))))).only(kept).at_most(most)
    assert len(chosen) == min(sum(kept), most)
    for picture, caption in zip((each for batch in chosen.batches(5) for each in batch), chosen.captions, strict=True):
        assert kept[int(caption)]
        assert torch.equal(picture, pictures[int(caption)])
