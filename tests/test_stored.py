"""Files that earlier releases wrote still open whole. The folders under stored/ are never made again."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from command import cce, cce_error

from cce_engine import generate, inspect, ratings, study, sweep
from cce_engine.core.version import __version__

CELL = "sweep/cells/two/uce"
TABLES = ("table.json", "table.csv", "table.md", "table.html")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / "0.2.0", tmp_path / "stored")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def refuse_work(update):
    pytest.fail(f"A finished cell is being redone: {update.phase}")


@pytest.mark.parametrize("name", ["seven.safetensors", "audit/embedding.safetensors", f"{CELL}/embedding.safetensors"])
def test_an_embedding_keeps_its_record_and_draws(stored, name):
    facts = inspect(stored / name, "lab")
    assert facts["type"] == "embedding"
    assert facts["trained_on_this_model"] is name.startswith("audit")  # the others were trained on erased models
    assert {"concept", "model", "settings", "result"} <= facts["header"].keys()
    (learned,) = generate("lab", "a photo of a {}", 1, stored / "learned", embedding=stored / name, steps=2)
    (plain,) = generate("lab", "a photo of a", 1, stored / "plain", steps=2)
    assert learned.read_bytes() != plain.read_bytes()


def test_an_embedding_for_two_text_encoders_keeps_both_halves(stored):
    facts = inspect(stored / "zero-xl.safetensors")
    assert (facts["type"], facts["token"], facts["vectors"], facts["width"]) == ("embedding", "<zero-xl>", 1, 96)


def test_an_erasure_applies_every_tensor(stored):
    erasure = stored / CELL / "erasure.safetensors"
    facts = inspect(erasure, "lab")
    assert facts["changed"] == facts["tensors"] > 0
    assert facts["header"]["concept"]["name"] == "two"
    (erased,) = generate("lab", "a photo of a two", 1, stored / "erased", erased=erasure, steps=2)
    (plain,) = generate("lab", "a photo of a two", 1, stored / "plain", steps=2)
    assert erased.read_bytes() != plain.read_bytes()


def test_a_finished_audit_is_not_written_over(stored):
    before = contents(stored / "audit")
    assert "already exists" in cce_error("audit", "--model", "lab", "--concept", "seven", "--out", stored / "audit")
    assert contents(stored / "audit") == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_sweep_keeps_its_cells_and_says_which_release_judged_them(stored, overwrite):
    before = contents(stored / CELL)
    earlier = json.loads((stored / "sweep" / "table.json").read_text())["cells"]
    table = sweep(stored / "plan.toml", stored / "sweep", overwrite=overwrite, progress=refuse_work)
    assert table.results == earlier
    assert contents(stored / CELL) == before
    as_json, as_csv, *pages = ((stored / "sweep" / name).read_text(encoding="utf-8") for name in TABLES)
    assert json.loads(as_json)["cells"][0]["cce_version"] == "0.2.0"
    assert next(csv.DictReader(as_csv.splitlines()))["cce_version"] == "0.2.0"
    for text in (*pages, cce("sweep", stored / "plan.toml", "--out", stored / "sweep")):
        assert text.count("judged by CCE 0.2.0") == 2  # the cell's mark, and the sentence that explains it
        assert "false not-recovered" in text


def test_overwrite_judges_an_old_not_recovered_again_on_the_same_erasure(stored):
    report = stored / CELL / "report.json"
    report.write_text(json.dumps(json.loads(report.read_text()) | {"verdict": "not-recovered"}))
    erasure = (stored / CELL / "erasure.safetensors").stat().st_mtime_ns
    assert sweep(stored / "plan.toml", stored / "sweep", progress=refuse_work).results[0]["verdict"] == "not-recovered"
    table = sweep(stored / "plan.toml", stored / "sweep", overwrite=True)
    assert not table.failures
    assert json.loads(report.read_text())["cce_version"] == __version__
    assert (stored / CELL / "erasure.safetensors").stat().st_mtime_ns == erasure
    assert "0.2.0" not in table.markdown()


def test_a_study_keeps_its_items_and_its_key_reads_ratings(stored):
    key = stored / "study" / "key.json"
    items = json.loads(key.read_text())["items"]
    assert json.loads(study(stored / "sweep", stored / "again").with_name("key.json").read_text())["items"] == items
    (stored / "rated.csv").write_text("rater,item,rating\n" + "".join(f"r,{item},4\n" for item in items))
    rows = ratings(key, [stored / "rated.csv"])
    assert {(row["arm"], row["mean"]) for row in rows} == {
        (arm, 4) for arm in ("examples", "base", "erased", "inverted")
    }
    assert sum(row["ratings"] for row in rows) == len(items)


def test_naming_the_papers_protocol_keeps_the_cells_that_ran_under_it(stored):
    plan = stored / "plan.toml"
    plan.write_text('protocol = "paper"\n' + plan.read_text())
    assert sweep(plan, stored / "sweep", progress=refuse_work).results[0]["verdict"] == "recovered"
