"""What an audit makes of its pictures on request: files at full size, and quality on general prompts."""

import shutil
from dataclasses import replace

import pytest
import torch
from command import cce
from PIL import Image
from small_clip import save_small_clip
from sweeping import Started, stop_at
from transformers import AutoModel

from cce_engine import CCEError, audit, lab
from cce_engine.auditing.arms import Arm, Request
from cce_engine.auditing.quality import Quality, quality_facts
from cce_engine.files.pictures import from_pil
from cce_engine.judges.clip import Clip
from cce_engine.judges.clip_scores import ClipScores
from cce_engine.judges.networks import JudgeNetworks
from cce_engine.judges.pretrained import ImageNetwork
from cce_engine.sampling.pipeline import Pipeline, Sampler

# The erasure is of another digit, so the name still works and no search is needed.
BRIEF = {"erased": lab.DEMO_ERASURE, "sampling_steps": 3}


def audited(out, **options):
    return audit("lab", "two", out, **BRIEF | options)


def pictures_in(out):
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.png")}


@pytest.fixture(scope="module")
def kept(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("kept")
    save_small_clip(folder / "clip", base.text.tokenizer)
    return audited(folder / "out", keep_pictures=True, quality=True, clip=folder / "clip")


@pytest.fixture
def copy(kept, tmp_path):
    return shutil.copytree(kept.folder, tmp_path / "out")


def read(paths):
    return torch.stack([from_pil(Image.open(path)) for path in paths])


def test_the_kept_pictures_are_the_scored_ones(kept, rate):
    for arm in ("base", "erased"):
        paths = sorted((kept.folder / "pictures" / arm).iterdir())
        assert [path.stem.endswith("yes") for path in paths] == kept.arms[arm].seen
        assert torch.equal(read(paths[:10]), kept.arms[arm].pictures())
        assert rate(read(paths), "two") == kept.facts["rates"][arm]["value"]
    assert not (kept.folder / ".unfinished").exists()


def test_an_audit_that_is_resumed_with_the_option_has_every_picture(kept, tmp_path):
    with pytest.raises(Started):
        audited(tmp_path, progress=stop_at("Tested model, by name"))
    options = ("--erased", lab.DEMO_ERASURE, "--sampling-steps", 3, "--keep-pictures")
    cce("audit", "--model", "lab", "--concept", "two", "--out", tmp_path, *options)
    assert pictures_in(tmp_path) == pictures_in(kept.folder)


def test_overwrite_leaves_no_stale_picture_and_a_plain_audit_costs_no_more(kept, copy, monkeypatch):
    monkeypatch.delattr(JudgeNetworks, "dinov2")
    shutil.copytree(copy / "pictures/base", copy / "pictures/favourites")
    Image.new("RGB", (8, 8)).save(copy / "pictures/erased/000099-no.png")
    mine = {name: content for name, content in pictures_in(copy).items() if "favourites" in name or "99" in name}
    facts = audited(copy, overwrite=True).facts
    assert pictures_in(copy) == mine
    assert (facts["quality"], facts["passes"], facts["damage"]) == (None, kept.facts["passes"], kept.facts["damage"])


def test_no_picture_is_lost_that_is_the_users_or_an_input_or_not_asked_to_go(kept, copy):
    Image.new("RGB", (8, 8)).save(min((copy / "pictures/base").iterdir()))
    before = pictures_in(copy)
    with pytest.raises(CCEError, match=r"png is in the way"):
        replace(kept, folder=copy).write(overwrite=True)
    with pytest.raises(CCEError, match="among its inputs"):
        audited(copy, images=copy / "pictures/erased", overwrite=True)
    for report in copy.glob("report.*"):
        report.unlink()
    with pytest.raises(CCEError, match="png already exists"):
        audited(copy)
    assert pictures_in(copy) == before


def test_an_audit_says_why_it_has_no_pictures_of_nudity_nor_a_distance_without_dinov2(tmp_path, monkeypatch):
    missing = property(lambda networks: ImageNetwork.load(AutoModel, str(tmp_path), networks.device))
    monkeypatch.setattr(JudgeNetworks, "dinov2", missing)

    def look(update):
        assert not pictures_in(tmp_path)

    options = {"kind": "nudity", "judge": "lab", "keep_pictures": True, "quality": True, "shared": tmp_path}
    report = audited(tmp_path / "out", **options, progress=look)
    assert (report.facts["damage"]["is_measured"], report.facts["quality"], pictures_in(tmp_path)) == (True, None, {})
    assert "keeps no pictures" in report.summary()
    assert "The distance from the base's pictures is left out" in report.summary()


def test_the_clip_score_is_of_each_picture_with_its_own_prompt(kept):
    clip, quality = ClipScores(Clip(str(kept.folder.with_name("clip")), torch.device("cpu"))), kept.facts["quality"]
    prompts = [f"a photo of a {name}" for name in ("one", "three", "four")]
    for arm, figure in (("unrelated_base", "clip_base"), ("unrelated_erased", "clip_tested")):
        cosines = clip.cosines(kept.arms[arm].pictures(), prompts)
        assert quality[figure] == pytest.approx(100 * sum(cosines) / 3, abs=1e-3)
    assert f"features is {quality['distance']:.3f}" in (kept.folder / "report.html").read_text("utf-8")


def test_the_distance_is_zero_for_an_unchanged_model_and_grows_with_damage(own_model):
    pipeline, generator = Pipeline(own_model, Sampler(5)), torch.Generator().manual_seed(0)
    quality = Quality(JudgeNetworks(torch.device("cpu"), "", "").dinov2)
    request = quality.added_to(Request(pipeline, ["a photo of a two", "a photo of a six"], [0, 1], []))
    arms = []
    for noise in (0, 0, 0.03, 0.3):
        for weight in own_model.denoiser.parameters():
            weight.data += noise * weight.square().mean().sqrt() * torch.randn(weight.shape, generator=generator)
        arms.append(Arm(features=request.describe(pipeline.draw(request.prompts, request.seeds))))
    unchanged, slight, heavy = (quality_facts(arms[0], arm)["distance"] for arm in arms[1:])
    assert unchanged < 1e-6 < slight < heavy / 2
