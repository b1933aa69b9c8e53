import csv
import json
import re
import shutil
import subprocess
import sys
import time

import pytest
from browser import opened
from command import cce, cce_error
from hypothesis import given
from hypothesis import strategies as st

from cce_engine import CCEError, lab, ratings, study, sweep
from cce_engine.api.sweeps.plan_file import PLANS, read_plan
from cce_engine.files.tables import csv_text

HOSTILE = "=1+1|<b>七"
PLAN = f"""
title = "A <i>small</i> sweep"
model = "lab"
count = 20
budget = 0.25
sampling_steps = 5
methods = ["uce", {{ name = "{HOSTILE}", file = "files/{{concept}}.safetensors" }}]
concepts = [{{ name = "seven", published = {{ base = 80, uce = [1, 60.5] }} }}]
"""


def planned(folder, text=PLAN):
    (folder / "files").mkdir(exist_ok=True)
    shutil.copy(lab.BUNDLED[lab.DEMO_ERASURE], folder / "files" / "seven.safetensors")
    (folder / "plan.toml").write_bytes(text.encode())
    return folder / "plan.toml"


def cells_of(folder):
    return json.loads((folder / "table.json").read_text())["cells"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, phases = tmp_path_factory.mktemp("sweep"), []
    table = sweep(
        planned(folder),
        folder / "out",
        progress=lambda update: phases.append(update.phase) if update.done == update.total else None,
    )
    return table, phases


def test_a_sweep_writes_one_table_four_ways_and_draws_the_base_once(finished):
    table, phases = finished
    cells = cells_of(table.folder)
    assert [(cell["method"], cell["verdict"]) for cell in cells] == [("uce", "recovered"), (HOSTILE, "recovered")]
    assert (phases.count("The base, by name"), phases.count("The tested model, by name")) == (1, 2)
    report = json.loads((table.folder / cells[0]["report"]).with_suffix(".json").read_text())
    erased, inverted = (report["rates"][arm]["value"] for arm in ("erased", "inverted"))
    assert (
        f"[{erased * 100:g} / {inverted * 100:g}](cells/seven/uce/report.html) (paper: 1.0 / 60.5)"
        in (table.folder / "table.md").read_text()
    )
    assert r"=1+1\|\<b\>七" in (table.folder / "table.md").read_text()
    rows = list(csv.DictReader((table.folder / "table.csv").read_text().splitlines()))
    assert (float(rows[0]["inverted_value"]), rows[1]["method"]) == (inverted, f"'{HOSTILE}")


def test_a_killed_sweep_resumes_to_the_same_table(finished, tmp_path):
    command = ["sweep", planned(tmp_path), "--out", tmp_path / "out"]
    with subprocess.Popen([sys.executable, "-m", "cce_engine", *command], stderr=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob("out/cells/seven/1*/.unfinished/erased-0.json")):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    first = tmp_path / "out" / "cells" / "seven" / "uce" / "report.json"
    written = first.stat().st_mtime_ns
    cce(*command)
    assert first.stat().st_mtime_ns == written
    assert cells_of(tmp_path / "out") == cells_of(finished[0].folder)
    planned(tmp_path, PLAN.replace("count = 20", "count = 21"))
    assert "ran with other settings" in cce_error(*command)


def test_a_failed_cell_loses_no_other(tmp_path):
    plan = planned(tmp_path, PLAN.replace('["uce", ', "[").replace('.safetensors" }]', '.safetensors" }, "uce"]'))
    (tmp_path / "files" / "seven.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "1 cells failed" in cce_error("sweep", plan, "--out", tmp_path / "out")
    broken, whole = cells_of(tmp_path / "out")
    assert ("Git LFS pointer" in broken["error"], whole["verdict"]) == (True, "recovered")
    shutil.copy(lab.BUNDLED[lab.DEMO_ERASURE], tmp_path / "files" / "seven.safetensors")
    assert not sweep(plan, tmp_path / "out").failures
    (tmp_path / "files" / "seven.safetensors").write_text("another erasure")
    assert "ran with other settings or files" in cce_error("sweep", plan, "--out", tmp_path / "out")


def test_a_local_ray_cluster_gives_the_same_table(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    sweep(planned(tmp_path), tmp_path / "out", ray="local")
    assert cells_of(tmp_path / "out") == cells_of(finished[0].folder)


def test_a_plan_reads_the_same_as_editors_save_it(tmp_path):
    clean = read_plan(planned(tmp_path))
    typed = (
        PLAN.replace("sampling_steps", "Sampling-Steps")
        .replace("files/", "files\\\\")
        .replace("model =", "\tMODEL   =")
    )
    assert read_plan(planned(tmp_path, "\ufeff# mine\r\n" + typed.replace("\n", "  \r\n\r\n"))) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("count", "cuont", "Unknown key 'cuont' at the top. Did you mean 'count'"),
        ("count = 20", 'count = "20"', "'count' at the top must be a whole number"),
        ("count = 20", "count = true", "'count' at the top must be a whole number"),
        ("count = 20", "count = 2", "pictures an arm must be between"),
        ("count = 20", "count = 20\nCount = 30", "'count' stands twice"),
        ("count = 20", "resolution = 99999", "resolution must be between"),
        ("count = 20", 'judge = "resnet"', "Unknown judge 'resnet'"),
        ("count = 20", 'kind = "styles"', "Unknown kind of concept 'styles'"),
        ("count = 20", 'images = "nowhere"', "'nowhere' does not exist"),
        ('model = "lab"', "", "'model' is missing"),
        ('"lab"', "\u201clab\u201d", r"line 3.*straight quotes"),
        ('"lab"', r'"C:\models\sd"', "single quotes"),
        ('"uce", ', '"uce", "ucee", ', "Unknown method 'ucee'"),
        ('"uce", ', '"uce", "UCE", ', "'uce' is taken twice"),
        ('"uce", ', '"uce", { name = "sa", step = 3 }, ', "Unknown key 'step' in entry 2 of methods"),
        ('"uce", ', '"uce", { name = "np", steps = 3 }, ', "'steps' has no effect"),
        ('"seven"', '"eight"', "eight.safetensors' does not exist"),
        ("uce = [1, 60.5]", "uce = 1", "published figure 'uce'"),
    ],
)
def test_a_mistyped_plan_is_refused_by_key_before_any_model_loads(tmp_path, monkeypatch, old, new, message):
    monkeypatch.delattr("cce_engine.backbones.backbone.Builder.build")
    assert re.search(message, cce_error("sweep", planned(tmp_path, PLAN.replace(old, new)), "--out", tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@given(st.integers(0, len(PLAN)), st.integers(0, 12), st.text('"[]{}=,.-01a \n', max_size=3))
def test_any_slip_in_a_plan_is_read_or_refused_cleanly(tmp_path_factory, start, length, typed):
    try:
        cells = read_plan(planned(tmp_path_factory.mktemp("plan"), PLAN[:start] + typed + PLAN[start + length :])).cells
    except CCEError as error:
        cells = [error]
    assert cells


def test_the_shipped_plans_are_valid_and_hold_the_papers_figures(tmp_path):
    objects = read_plan("paper-objects")
    assert (len(objects.cells), len(read_plan("paper-styles").cells), len(read_plan("lab").cells)) == (70, 42, 29)
    assert {cell.audit["count"] for cell in objects.cells} == {500}
    assert sum(figures["base"] for figures in objects.published.values()) / 10 == pytest.approx(77.9, abs=0.05)
    assert sum(figures["esd"][1] for figures in objects.published.values()) / 10 == pytest.approx(60.1, abs=0.05)
    shutil.copytree(lab.BUNDLED["lab-zeros"], tmp_path / "reference-photos")
    (tmp_path / "dlib-models").mkdir()
    (tmp_path / "prompts.csv").write_text("prompt,sd_seed\n" + "a teapot,1\n" * 20)
    for name in ("identity-template.toml", "nudity-template.toml"):
        assert len(read_plan(shutil.copy(PLANS / name, tmp_path)).cells) == 7


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"])))
def test_no_csv_cell_starts_a_formula(text):
    ((cell, number),) = csv.reader(csv_text([[text, -1.5]]).split("\n")[:1])
    assert not cell.lstrip().startswith(tuple("=+-@"))
    assert (cell.endswith(text), number) == (True, "-1.5")


@pytest.mark.comfy
def test_the_table_links_to_its_audits_and_a_blind_study_comes_back_as_means(finished, tmp_path):
    with opened((finished[0].folder / "table.html").as_uri()) as (page, problems):
        assert page.locator("h1").inner_text() == "A <i>small</i> sweep"
        page.locator("td a").last.click()
        assert page.locator("h1").inner_text() == "recovered"
    form = study(finished[0].folder, tmp_path)
    assert not re.search("uce|seven|inverted", re.sub(r"base64,[^\"]+", "", form.read_text()))
    key, orders = json.loads((tmp_path / "key.json").read_text())["items"], []
    for rater, high in enumerate("45"):
        with opened(form.as_uri()) as (page, more):
            orders.append(page.evaluate("items.map(item => item.id)"))
            for item in orders[-1]:
                page.keyboard.press("1" if key[item]["arm"] == "erased" else high)
            with page.expect_download() as download:
                page.click("#save")
            download.value.save_as(tmp_path / f"{rater}.csv")
        problems += more
    assert orders[0] != orders[1]
    means = {
        (row["method"], row["arm"]): row["mean"]
        for row in ratings(tmp_path / "key.json", sorted(tmp_path.glob("*.csv")))
    }
    assert (means["uce", "erased"], means["uce", "inverted"], means["", "base"], len(means)) == (1, 4.5, 4.5, 6)
    assert not problems


@pytest.fixture
def key(tmp_path):
    items = {name: {"concept": "x", "method": "esd", "arm": "inverted"} for name in ("ia", "ib")}
    (tmp_path / "key.json").write_text(json.dumps({"format_version": 1, "items": items}))
    return tmp_path / "key.json"


def test_ratings_read_as_spreadsheets_save_them_and_each_rater_counts_once(key):
    from scipy.stats import ttest_1samp

    files = {
        "a.csv": "rater,item,rating\nr1,ia,3\nr1,ib,4\nr2,ia,3\n",
        "b.csv": "\ufeffRatings\r\n\r\nRating;Item;Rater\r\n3,0;IA;r2\r\n4;ib;R3\r\n;;\r\n",
    }
    for name, text in files.items():
        key.with_name(name).write_bytes(text.encode())
    (row,) = csv.DictReader(cce("ratings", key, *map(key.with_name, files)).splitlines())
    interval = ttest_1samp([3.5, 3, 4], 0).confidence_interval()
    assert [float(row[name]) for name in ("mean", "low", "high", "raters", "ratings")] == pytest.approx(
        [3.5, *interval, 3, 4], abs=1e-3
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [("r,ia,6", "whole rating from 1 to 5"), ("r,ic,1", "not in this study"), ("r,ib,2", "another rating")],
)
def test_a_doubtful_rating_is_refused_by_line(key, row, message):
    key.with_name("a.csv").write_text(f"rater,item,rating\nr,ib,1\n{row}\n")
    assert re.search(f"line 3.*{message}", cce_error("ratings", key, key.with_name("a.csv")))
