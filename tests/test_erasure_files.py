import json
import os
import pickle
import shutil
import zipfile
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
from backbones import predict
from command import cce, cce_error
from hypothesis import given
from hypothesis import strategies as st
from published import LAYOUTS, TABLE, Edit, expected_weights, part
from transformers import CLIPTextModel

from cce_engine import CCEError, export, inspect, lab
from cce_engine.api.domains import domain_of
from cce_engine.api.sources import open_erasure
from cce_engine.backbones.loader import Loader
from cce_engine.files.embeddings import load_embedding
from cce_engine.files.tensors import TRUST_VARIABLE, LazyTensor, read_tensor_file
from cce_engine.lab.settings import DOMAIN
from cce_engine.weights.changes import compare
from cce_engine.weights.checkpoint import open_checkpoint, save_single_file
from cce_engine.weights.erasures import read_erasure
from cce_engine.weights.families import SD2
from cce_engine.weights.folders import locate
from cce_engine.weights.stored_text import _spelled_for, with_idle_layer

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
    assert_weights(merged(path, checkpoint), expected_weights(edit, layout))
    assert inspect(path)["type"] in ("erasure", "checkpoint")


def prefixed(prefix, tensors):
    return {prefix + name: value for name, value in tensors.items()}


WRAPPED = {
    "state_dict": lambda e: {"state_dict": e.compvis(e.whole), "best": np.float64(0.1), "seen": {1}},
    "model": lambda e: {"model": part(e.edited, "unet"), "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
    "model, under CompVis names": lambda e: {"model": e.compvis(e.whole), "step": torch.tensor(3)},
    "compiled": lambda e: prefixed("_orig_mod.", part(e.edited, "unet")),
    "compiled and distributed": lambda e: {"model": prefixed("_orig_mod.module.", part(e.edited, "unet"))},
    "compiled inside": lambda e: {k.replace("_model.", "_model._orig_mod."): v for k, v in e.ldm(e.edited).items()},
    "a trainer's words": lambda e: e.compvis(e.whole) | {"embedding_manager.string_to_param_dict.*": torch.ones(1, 64)},
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_wrapped_and_bare_dictionaries_load_alike(edit, checkpoint, wrapper):
    assert_weights(merged(edit.pickle("wrapped.ckpt", WRAPPED[wrapper](edit)), checkpoint), edit.whole)


def test_an_early_web_ui_embedding_loads(edit):
    vectors = torch.randn(2, 64)
    words = torch.nn.ParameterDict({"*": torch.nn.Parameter(vectors)})
    path = edit.pickle("old.pt", {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": words})
    assert torch.equal(load_embedding(path).vectors, vectors)


@pytest.mark.parametrize("as_model", [False, True])
def test_added_tokens_stay_usable(edit, checkpoint, as_model):
    folder = edit.pipeline("fmn", added=("<s1>", "<s2>"))
    model = Loader("cpu").load(open_checkpoint(folder) if as_model else merged(folder, checkpoint))
    ids = model.text.ids(["a <S2>."])
    plain = ids.masked_fill(ids >= len(model.text.table), 601)  # the row that <s2> was copied from
    assert torch.allclose(model.condition_ids(ids).states, model.condition_ids(plain).states, atol=1e-6)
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
    with pytest.raises(CCEError, match="Set --weights to ema or plain"):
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


def zipped(edit):
    with zipfile.ZipFile(edit.folder / "erasure.zip", "w") as archive:
        archive.write(LAYOUTS["new UCE"](edit), "uce.safetensors")
    return edit.folder / "erasure.zip"


BAD_FILES = {
    r"a \.zip archive": zipped,
    "match nothing.*ema.mid_block": lambda e: e.pickle(
        "x", {"model": part(e.edited, "unet"), "ema": {KEY: torch.ones(128, 64)}}
    ),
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
    "Flux weights under their single-file names": lambda e: e.safetensors(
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
    content = {KEY: torch.ones(1), "x": trap}
    old = edit.pickle("old.pt", content, _use_new_zipfile_serialization=False)
    for path in (edit.pickle("zip.pt", content), old, written(edit, pickle.dumps(trap, 2))):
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
    model = Loader("cpu").load(open_checkpoint(path))
    assert (model.fingerprint, model.resolution, domain_of(model.checkpoint)) == (erased.fingerprint, 32, DOMAIN)
    assert torch.equal(*(predict(each, torch.ones(1, 4, 4, 4), 500, "a seven") for each in (model, erased)))
    assert Loader("cpu").load(merged(path, checkpoint)).fingerprint == erased.fingerprint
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
    foreign, own = (open_erasure(lab.DEMO_ERASURE, model) for model in (other, checkpoint))
    assert foreign.is_from_other_base
    assert "another model" in foreign.summary()
    assert not own.is_from_other_base
    assert "another model" not in own.summary()
    assert not open_erasure(LAYOUTS["new UCE"](edit), other).is_from_other_base


def holding(checkpoint, tensors):
    return replace(checkpoint, weights={name: LazyTensor.of(value) for name, value in tensors.items()})


def rounded(tensors, *dtypes):
    for dtype in dtypes:
        tensors = {name: value.to(dtype) for name, value in tensors.items()}
    return tensors


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize("dtypes", [[E4M3], [E5M2], [torch.bfloat16, E4M3], [E4M3, torch.float32]])
def test_an_fp8_copy_is_no_erasure(edit, checkpoint, dtypes):
    copy = rounded(edit.base, *dtypes)
    with pytest.raises(CCEError, match=r"changes no tensor.*fp8"):
        merged(edit.safetensors("copy.safetensors", copy), checkpoint)
    with pytest.raises(CCEError, match=r"changes no tensor.*fp8"):
        merged(edit.safetensors("original.safetensors", edit.base), holding(checkpoint, copy))


def test_an_erasure_in_fp8_is_tested_as_stored(edit, checkpoint):
    finer_than_a_step = {f"unet.{KEY}": edit.base[f"unet.{KEY}"] * 1.02}
    stored = rounded(edit.base | finer_than_a_step, E4M3)
    erasure = read_erasure(edit.safetensors("fp8.safetensors", stored), checkpoint)
    assert [change.name for change in erasure.changes] == list(finer_than_a_step)
    assert_weights(erasure.applied_to(checkpoint), rounded(stored, torch.float32))


def test_a_small_edit_is_not_taken_for_what_fp8_rounded_away(edit, checkpoint):
    norm = "text_encoder.final_layer_norm.weight"
    base = rounded(edit.base | {norm: torch.ones(64)}, E4M3, torch.float32)
    faint = {key: value * 1e-4 if "alpha" in key else value for key, value in edit.lora.items()}
    for tensors, count in (({norm: torch.full((64,), 1.02)}, 1), (faint, 8)):
        assert len(read_erasure(edit.safetensors(str(count), tensors), holding(checkpoint, base)).changes) == count


def with_zeros_from(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)].ljust(len(content), b"\0"))
    return path


@pytest.mark.parametrize("share", [0.5, 0.99])
@pytest.mark.parametrize(
    "layout", ["new UCE", "LECO", "a whole single file", "ESD nested by layer", "the same in torch's old container"]
)
def test_an_unfinished_download_is_refused_as_an_erasure(edit, checkpoint, layout, share):
    with pytest.raises(CCEError, match=r"unfinished download|truncated or damaged"):
        merged(with_zeros_from(LAYOUTS[layout](edit), share), checkpoint)


def test_an_unfinished_download_is_refused_as_a_model(edit, checkpoint):
    save_single_file(checkpoint, edit.folder / "model.safetensors", None, {}, False)
    with_zeros_from(edit.pipeline("folder") / "unet" / "diffusion_pytorch_model.safetensors", 0.5)
    for path in (with_zeros_from(edit.folder / "model.safetensors", 0.5), edit.folder / "folder"):
        with pytest.raises(CCEError, match="unfinished download"):
            open_checkpoint(path)


def test_zeros_that_start_in_the_last_tensor_or_cover_a_norm_are_refused(edit):
    old = edit.pickle("old.pt", {KEY: torch.ones(128, 64)}, _use_new_zipfile_serialization=False)
    aligned = edit.safetensors("x", {"a": torch.ones(9), "b.norm1.weight": torch.zeros(9), "c": torch.zeros(999)})
    for path in (with_zeros_from(old, 0.5), aligned):
        with pytest.raises(CCEError, match="unfinished download"):
            read_tensor_file(path)


def test_tensors_that_really_are_zero_are_no_unfinished_download(edit, checkpoint):
    last = max(key for key in edit.lora if "lora_up" in key)
    lora = edit.safetensors("lora.safetensors", edit.lora | {last: torch.zeros_like(edit.lora[last])})
    assert len(read_erasure(lora, checkpoint).changes) == 7
    ablated = {KEY: torch.zeros(128, 64)}
    for path in (edit.safetensors("x", ablated), edit.pickle("y", ablated, _use_new_zipfile_serialization=False)):
        assert len(read_erasure(path, checkpoint).changes) == 1
    text = with_idle_layer(part(holding(checkpoint, edit.base).weights, "text_encoder"))
    stored = _spelled_for(SD2.encoders[0], text)
    path = edit.safetensors("idle.safetensors", {name: tensor.read() for name, tensor in stored.items()})
    assert path.read_bytes().endswith(bytes(4096))
    assert read_tensor_file(path).tensors.keys() == stored.keys()


def test_nan_that_the_base_has_too_is_no_fault_of_the_erasure(edit, checkpoint):
    name = "text_encoder.encoder.layers.1.mlp.fc1.weight"
    broken = edit.base[name].clone()
    broken[3] = torch.nan
    base = holding(checkpoint, edit.base | {name: broken})
    erasure = read_erasure(edit.safetensors("x", edit.whole | {name: broken.half()}), base)
    assert erasure.weights.keys() == edit.edited.keys()
    assert compare(name, broken, broken * 2).relative == pytest.approx(1)
    with pytest.raises(CCEError, match="not finite"):
        compare(name, broken, broken.roll(1, 0))


@pytest.mark.parametrize("strength", [-10, -1, 0.5, 1, 3])
def test_strength_scales_the_difference_from_the_base(edit, checkpoint, strength):
    erasure = read_erasure(LAYOUTS["new UCE"](edit), checkpoint).scaled(checkpoint, strength)
    for change in erasure.changes:
        difference = strength * (edit.edited[change.name] - edit.base[change.name])
        torch.testing.assert_close(erasure.weights[change.name].read(), edit.base[change.name] + difference)
        assert change.largest == pytest.approx(difference.abs().max().item())
    assert erasure.strength == strength
    assert (f"at strength {strength}:" in erasure.summary()) == (strength != 1)


@pytest.mark.parametrize("strength", [0, float("nan"), float("inf"), -10.1])
def test_a_strength_out_of_range_is_refused(checkpoint, strength):
    with pytest.raises(CCEError, match="The strength must"):
        open_erasure(lab.DEMO_ERASURE, checkpoint).scaled(checkpoint, strength)


@pytest.fixture
def hub(edit, tmp_path_factory, monkeypatch):
    """Serves the edit's folder as every repository. Gives the folder that downloads arrive in."""
    cache = tmp_path_factory.mktemp("cache")

    def listed(repository):
        return [path.relative_to(edit.folder).as_posix() for path in edit.folder.rglob("*") if path.is_file()]

    def download(repository, allow_patterns):
        names = list(huggingface_hub.utils.filter_repo_objects(listed(repository), allow_patterns=allow_patterns))
        assert names, "the client warns when nothing matches"
        for name in names:
            (cache / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(edit.folder / name, cache / name)
        return cache

    monkeypatch.setattr(huggingface_hub, "list_repo_files", listed)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache


def test_one_file_of_a_hub_repository_can_be_named(edit, checkpoint, hub):
    for name in ("van gogh [1].pt", "delta-100"):
        edit.pickle(name, part(edit.edited, "unet"))
    for source in ("someone/erased", "someone/erased/misspelt.pt"):
        with pytest.raises(CCEError, match=r"Name a file: someone/erased/van gogh \[1\]\.pt\.$"):
            locate(source)
    assert not list(hub.iterdir())
    for name in ("van gogh [1].pt", "delta-100"):
        assert_weights(merged(f"someone/erased/{name}", checkpoint), edit.whole)


def test_a_hub_file_brings_the_config_beside_it(edit, hub):
    wanted = {"adapter_model.safetensors", "adapter_config.json", "v.ckpt", "v.yaml"}
    for name in (*wanted, "other.ckpt"):
        (edit.folder / name).touch()
    locate("someone/erased/adapter_model.safetensors")
    locate("someone/erased/v.ckpt")
    assert {path.name for path in hub.iterdir()} == wanted


def test_a_hub_folder_brings_one_copy_of_each_network(edit, checkpoint, hub):
    (edit.pipeline("mace") / "unet" / "diffusion_pytorch_model.bin").touch()
    assert_weights(open_checkpoint("someone/erased/mace"), edit.whole)
    assert not list(hub.rglob("*.bin"))


def test_a_mistyped_local_path_is_not_looked_for_on_the_hub(edit, hub, monkeypatch):
    monkeypatch.chdir(edit.folder)
    (edit.folder / "runs").mkdir()
    for source in ("runs/absent/esd.pt", "absent/esd.pt"):
        with pytest.raises(CCEError, match="does not exist"):
            locate(source)


def test_the_lab_model_runs_in_plain_diffusers():
    from diffusers import StableDiffusionPipeline

    pipeline = StableDiffusionPipeline.from_pretrained(str(lab.MODEL))
    assert pipeline("a seven", num_inference_steps=1).images[0].size == (32, 32)


def test_a_new_lab_model_is_stored_in_fp16_and_loads_in_fp32(shaped):
    encoder = CLIPTextModel.from_pretrained(shaped / "text_encoder")
    stored = read_tensor_file(shaped / "text_encoder" / "model.safetensors").tensors
    assert encoder.dtype == torch.float32
    assert {tensor.read().dtype for name, tensor in stored.items() if name.endswith("weight")} == {torch.float16}
