import json
import os
import pickle
from dataclasses import replace

import pytest
import torch
from command import cce, cce_error
from hypothesis import given
from hypothesis import strategies as st
from published import LAYOUTS, TABLE, Edit, expected_weights, part

from cce_engine import CCEError, export, inspect, lab
from cce_engine.api.sources import open_erasure
from cce_engine.backbones.backbone import Builder
from cce_engine.files.tensors import TRUST_VARIABLE, LazyTensor
from cce_engine.weights.changes import compare
from cce_engine.weights.checkpoint import open_checkpoint
from cce_engine.weights.erasures import read_erasure

pytestmark = pytest.mark.core
KEY = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"


@pytest.fixture
def edit(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    return Edit(checkpoint, tmp_path)


def assert_weights(checkpoint, expected):
    assert checkpoint.weights.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(checkpoint.weights[name].read().float(), tensor), name


def merged(path, checkpoint, weights="auto"):
    return read_erasure(path, checkpoint, weights).applied_to(checkpoint)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_published_layout_gives_the_same_weights(edit, checkpoint, layout):
    path = LAYOUTS[layout](edit)
    if layout == "Selective Amnesia" and torch.__version__ < "2.6":
        with pytest.raises(CCEError, match="ModelCheckpoint"):
            merged(path, checkpoint)
        return
    assert_weights(merged(path, checkpoint), expected_weights(edit, layout))
    assert inspect(path)["type"] in ("erasure", "checkpoint")


def test_wrapped_and_bare_dictionaries_load_alike(edit, checkpoint):
    assert_weights(
        merged(edit.pickle("wrapped.ckpt", {"state_dict": edit.compvis(edit.whole)}), checkpoint), edit.whole
    )


@pytest.mark.parametrize("as_model", [False, True])
def test_added_tokens_stay_usable(edit, checkpoint, as_model):
    folder = edit.pipeline("fmn", added=("<s1>", "<s2>"))
    model = Builder("cpu").build(open_checkpoint(folder) if as_model else merged(folder, checkpoint))
    ids = model.text.ids(["a <S2>."])
    plain = ids.masked_fill(ids >= len(model.text.table), 601)  # the row that <s2> was copied from
    assert torch.allclose(model.text.states(ids), model.text.states(plain), atol=1e-6)
    assert not torch.equal(ids, plain)


def drifted(tensors, seed):
    """A UNet's other set of weights: different everywhere, as EMA and plain weights are."""
    generator = torch.Generator().manual_seed(seed)
    unet = {name: value for name, value in tensors.items() if name.startswith("unet.")}
    return tensors | {
        name: value + 0.01 * torch.randn(value.shape, generator=generator) for name, value in unet.items()
    }


def test_the_edited_set_of_ema_and_plain_weights_is_chosen(edit, checkpoint):
    tuned = drifted(edit.base, 1)
    lagging = {name: edit.base[name].lerp(value, 0.5) for name, value in tuned.items()}
    cases = {
        "only plain edited": (edit.whole, edit.base, "plain"),
        "only EMA edited": (edit.base, edit.whole, "EMA"),
        "plain edited, beside a stock EMA": (edit.whole, drifted(edit.base, 2), "plain"),
        "EMA edited, beside stock plain weights": (drifted(edit.base, 2), edit.whole, "EMA"),
        "a fine-tune with an EMA that follows it": (tuned, lagging, "EMA"),
    }
    for case, (plain, ema, chosen) in cases.items():
        path = edit.pickle(f"{case}.ckpt", edit.compvis(plain) | edit.ema(ema))
        erasure = read_erasure(path, checkpoint)
        assert f"using the {chosen} ones" in erasure.summary(), case
        assert_weights(erasure.applied_to(checkpoint), plain if chosen == "plain" else ema)
    assert_weights(merged(path, checkpoint, "plain"), tuned)


def test_ema_and_plain_weights_without_evidence_are_not_guessed_at(edit, checkpoint):
    both = edit.pickle("both.ckpt", edit.compvis(drifted(edit.base, 1)) | edit.ema(drifted(edit.base, 2)))
    with pytest.raises(CCEError, match="--weights ema or --weights plain"):
        merged(both, checkpoint)
    assert_weights(merged(both, checkpoint, "ema"), drifted(edit.base, 2))


def test_an_unedited_copy_of_a_base_with_both_sets_is_no_erasure(edit, checkpoint):
    ema = drifted(edit.base, 1)
    base = replace(
        checkpoint, other_weights={name: LazyTensor.of(ema[name]) for name in ema if name.startswith("unet.")}
    )
    with pytest.raises(CCEError, match=r"changes no tensor.*Neither its EMA"):
        merged(edit.pickle("stock.ckpt", edit.compvis(edit.base) | edit.ema(ema)), base)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_copy_in_any_precision_is_no_erasure(edit, checkpoint, dtype):
    copy = edit.safetensors(
        "copy.safetensors", {key: value.to(dtype) for key, value in part(edit.base, "unet").items()}
    )
    with pytest.raises(CCEError, match="changes no tensor"):
        merged(copy, checkpoint)
    assert inspect(copy, "lab")["changed"] == 0


ROUNDINGS = st.lists(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]), max_size=3)


@given(st.integers(0, 2**31), st.floats(-6, 2), ROUNDINGS, ROUNDINGS)
def test_rounding_is_never_a_change_and_an_edit_always_is(seed, exponent, first, second):
    values = torch.randn(500, generator=torch.Generator().manual_seed(seed)) * 10**exponent
    old, new, edited = values, values, values.clone()
    edited[7] += 0.05 * values[7].abs() + 1e-6
    for dtype in first:
        old = old.to(dtype)
    for dtype in second:
        new, edited = new.to(dtype), edited.to(dtype)
    assert compare("unet.x", old, new) is None
    assert compare("unet.x", old, edited) is not None


def test_an_edit_finer_than_half_precision_counts_between_fp32_files():
    values = torch.randn(500, generator=torch.Generator().manual_seed(0))
    assert compare("unet.x", values, values * (1 + 1e-5)).relative == pytest.approx(1e-5, rel=0.05)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def written(edit, content):
    (edit.folder / "bad.safetensors").write_bytes(content)
    return edit.folder / "bad.safetensors"


def receler(edit):
    (edit.folder / "receler").mkdir()
    adapter = {"down.weight": torch.ones(4, 64), "down.bias": torch.ones(4), "up.weight": torch.ones(64, 4)}
    return edit.pickle("receler/eraser_weights.pt", {"mid_block.attentions.0": adapter}).parent


BAD_FILES = {
    "match nothing.*mid_block.nowhere": lambda e: e.safetensors(
        "x", part(e.edited, "unet") | {"mid_block.nowhere.weight": torch.ones(2)}
    ),
    "match nothing.*lora_unet_nowhere": lambda e: e.safetensors(
        "x", e.lora | {"lora_unet_nowhere.alpha": torch.ones(())}
    ),
    "only one of the two": lambda e: e.safetensors(
        "x", {key: value for key, value in e.lora.items() if "lora_up" not in key}
    ),
    r"shape \[5, 64\].*needs \[128, 64\]": lambda e: e.safetensors("x", {KEY: torch.ones(5, 64)}),
    "another model family, SDXL": lambda e: e.safetensors("x", {KEY: torch.ones(8, 2048)}),
    "another model family, Stable Diffusion 2": lambda e: e.safetensors("x", {KEY: torch.ones(8, 1024)}),
    "another model family, Flux": lambda e: e.safetensors(
        "x", {"double_blocks.0.img_attn.qkv.weight": torch.ones(2, 2)}
    ),
    "not finite": lambda e: e.safetensors("x", {KEY: torch.full((128, 64), torch.nan)}),
    "two different values": lambda e: e.safetensors(
        "x", {KEY: torch.ones(128, 64), f"unet.{KEY}": torch.zeros(128, 64)}
    ),
    "embed has shape": lambda e: e.pickle("x", {"embed": torch.ones(2, 768)}),
    "truncated or damaged ": lambda e: written(e, LAYOUTS["new UCE"](e).read_bytes()[:-100]),
    "truncated or damaged,": lambda e: written(e, LAYOUTS["ESD nested by layer"](e).read_bytes()[:-3000]),
    "Git LFS pointer": lambda e: written(e, b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"),
    "web page": lambda e: written(e, b"\n<!DOCTYPE html><title>Sign in</title>"),
    "is empty": lambda e: written(e, b""),
    "is an embedding": lambda e: e.safetensors("x", {"<word>": torch.ones(1, 64)}),
    "an SPM erasure": lambda e: e.safetensors("x", e.lora, {"prompts": "seven", "rank": "1", "alpha": "1"}),
    "a Receler erasure": receler,
    "does not exist": lambda e: e.folder / "missing.pt",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_erasure_is_refused_by_cause(edit, checkpoint, message):
    with pytest.raises(CCEError, match=message):
        merged(BAD_FILES[message](edit), checkpoint)


def test_a_pickle_never_runs_its_code(edit, checkpoint):
    trap = Runs(edit.folder / "ran")
    for path in (edit.pickle("zip.pt", {KEY: torch.ones(1), "x": trap}), written(edit, pickle.dumps(trap, 2))):
        with pytest.raises(CCEError, match=r"would call \w+\.mkdir|not a file of weights"):
            merged(path, checkpoint)
    assert not trap.path.exists()


def test_an_old_torch_opens_pickles_only_on_trust(edit, checkpoint, monkeypatch):
    path = LAYOUTS["ESD nested by layer"](edit)
    monkeypatch.delenv(TRUST_VARIABLE)
    monkeypatch.setattr(torch, "__version__", min(torch.__version__, type(torch.__version__)("2.9.1")))
    with pytest.raises(CCEError, match=TRUST_VARIABLE):
        merged(path, checkpoint)


def test_inspect_names_the_changed_layers(edit):
    path = LAYOUTS["ESD CompVis, SalUn"](edit)
    facts = json.loads(cce("inspect", path, "--model", "lab", "--json"))
    assert {change["name"] for change in facts["changes"]} == edit.edited.keys()
    first = facts["changes"][0]
    difference = edit.edited[first["name"]] - edit.base[first["name"]]
    assert first["relative"] == pytest.approx((difference.norm() / edit.base[first["name"]].norm()).item(), rel=1e-4)
    assert "8 tensors changed (8 in cross-attention)" in cce("inspect", path, "--model", "lab")
    assert "SPM" in cce("inspect", BAD_FILES["an SPM erasure"](edit))
    assert "no embedding, erasure or checkpoint" in cce_error(
        "inspect", edit.safetensors("y", {"a": torch.ones(1), "b": torch.ones(1)})
    )


def test_an_export_opens_as_the_erased_model(edit, checkpoint, erased):
    path = export("lab", lab.DEMO_ERASURE, edit.folder / "merged.safetensors")
    model = Builder("cpu").build(open_checkpoint(path))
    assert (model.fingerprint, model.resolution, model.is_lab) == (erased.fingerprint, 32, True)
    noisy, time = torch.ones(1, 4, 4, 4), torch.tensor([500])
    assert torch.equal(*(m.predict_noise(noisy, time, m.text.encode(["a seven"])) for m in (model, erased)))
    assert Builder("cpu").build(merged(path, checkpoint)).fingerprint == erased.fingerprint
    assert "already exists" in cce_error("export", "--model", "lab", "--erased", lab.DEMO_ERASURE, "--out", path)


def test_an_export_that_would_round_the_erasure_away_is_refused(edit):
    fine = edit.safetensors("fine.safetensors", {TABLE: edit.base[TABLE] * 1.001})
    with pytest.raises(CCEError, match="would undo the erasure"):
        export("lab", fine, edit.folder / "merged.safetensors", dtype="bf16")


def test_a_copy_of_the_bases_other_set_is_no_erasure(edit, checkpoint):
    ema = {name: value for name, value in drifted(edit.base, 1).items() if name.startswith("unet.")}
    base = replace(checkpoint, other_weights={name: LazyTensor.of(value) for name, value in ema.items()})
    with pytest.raises(CCEError, match="changes no tensor"):
        merged(edit.safetensors("unet.safetensors", part(ema, "unet")), base)


def test_our_erasure_on_another_model_is_flagged(edit, checkpoint):
    other = merged(LAYOUTS["AdvUnlearn file"](edit), checkpoint)
    assert "another model" in open_erasure(lab.DEMO_ERASURE, other).summary()
    assert "another model" not in open_erasure(lab.DEMO_ERASURE, checkpoint).summary()
