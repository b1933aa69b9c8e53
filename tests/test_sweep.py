import csv
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from command import cce, cce_error
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sweeping import Started, cells_of, edited, stop, stop_at, stored_sweep

from cce_engine import CCEError, lab, study, sweep
from cce_engine.api.sweeps.plan_file import PLANS, read_plan
from cce_engine.core.choices import GUARDS
from cce_engine.files.tables import csv_text
from cce_engine.files.tensors import read_tensor_file
from cce_engine.lab.settings import ERASERS

HOSTILE = "=1+1|<b>七"
PLAN = f"""
title = "A <i>small</i> sweep"
model = "lab"
count = 20
budget = 0.01
sampling_steps = 3
methods = ["uce", {{ name = "{HOSTILE}", file = "files/{{concept}}.safetensors" }}]
concepts = [{{ name = "seven", published = {{ base = 80, uce = [1, 60.5] }} }}]
"""
BRIEF = 'quality = false\nprobes = ["embedding"]\n'


def planned(folder, text=PLAN):
    (folder / "files").mkdir(exist_ok=True)
    shutil.copy(lab.BUNDLED[lab.DEMO_ERASURE], folder / "files" / "seven.safetensors")
    (folder / "plan.toml").write_bytes(text.encode())
    return folder / "plan.toml"


@pytest.fixture(scope="module", autouse=True)
def without_plots():
    """They take a second for each sweep, and test_comparing.py has them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cce_engine.api.sweeps.plots", None)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, without_plots):
    folder, phases = tmp_path_factory.mktemp("sweep"), []

    def note_drawn(update):
        if update.done == update.total and update.preview is not None:
            phases.append(update.phase)

    return sweep(planned(folder), folder / "out", keep_pictures=True, progress=note_drawn), phases


@pytest.fixture
def half_done(finished, tmp_path):
    """The plan of that sweep, and a copy of its folder from before the second cell."""
    out = shutil.copytree(finished[0].folder, tmp_path / "out")
    shutil.rmtree(finished[0].plan.cells[1].folder(out))
    return finished[0].folder.with_name("plan.toml"), out


def results_in(out):
    pictures = {path.relative_to(out): path.read_bytes() for path in out.glob("cells/**/*.png")}
    return cells_of(out), pictures


def test_a_sweep_writes_one_table_four_ways_and_draws_the_base_once(finished):
    table, phases = finished
    cells = cells_of(table.folder)
    assert [cell["method"] for cell in cells if cell["verdict"]] == ["uce", HOSTILE]
    assert (phases.count("Base model, by name"), phases.count("Tested model, by name")) == (1, 2)
    report = json.loads((table.folder / cells[0]["report"]).with_suffix(".json").read_text())
    erased, inverted = (report["rates"][arm]["value"] for arm in ("erased", "inverted"))
    entry = next(text for text in (table.folder / "table.md").read_text().split(" | ") if "/uce/" in text)
    assert entry.startswith(f"[{erased * 100:g} / {inverted * 100:g}](cells/seven/uce/report.html)")
    assert entry.endswith("(paper: 1.0 / 60.5)")
    assert r"=1+1\|\<b\>七" in (table.folder / "table.md").read_text()
    rows = list(csv.DictReader((table.folder / "table.csv").read_text().splitlines()))
    assert (float(rows[0]["inverted_value"]), rows[1]["method"]) == (inverted, f"'{HOSTILE}")


def test_each_cell_has_its_quality_and_its_pictures_with_the_shared_bases(finished):
    table, _ = finished
    for outcome, cell in zip(table.outcomes, cells_of(table.folder), strict=True):
        assert cell["distance"] == outcome.report["quality"]["distance"] > 0
        for arm in ("base", "erased", "inverted", "unrelated_base"):
            folder, rate = outcome.cell.folder(table.folder) / "pictures" / arm, outcome.rate(arm)
            assert [len(list(folder.glob(names))) for names in ("*", "*-yes.png")] == [rate["count"], rate["hits"]]
    assert "| Distance |" in table.markdown()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_sweep_resumes_to_the_same_table_and_pictures(finished, half_done, tmp_path):
    plan, out = half_done

    def die_after_an_arm(update):
        if list(out.glob("cells/seven/1*/.unfinished/erased-0-*.json")):
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        torch.set_num_threads(1)  # a fork has none of the pool's threads
        sweep(plan, out, keep_pictures=True, progress=die_after_an_arm)

    first = out / "cells" / "seven" / "uce" / "report.json"
    written, process = first.stat().st_mtime_ns, multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode == -signal.SIGKILL
    cce("sweep", plan, "--out", out, "--keep-pictures")
    assert first.stat().st_mtime_ns == written
    assert results_in(out) == results_in(finished[0].folder)
    other = planned(tmp_path, PLAN.replace("count = 20", "count = 21"))
    assert "ran with other settings" in cce_error("sweep", other, "--out", out)


def test_a_cell_that_is_redone_loses_its_kept_pictures_unless_they_are_an_input(half_done, tmp_path):
    out, text = half_done[1], PLAN.replace("count = 20", "count = 21")
    mine = shutil.copytree(out / "cells/seven/uce/pictures/base", out / "cells/seven/uce/pictures/mine")
    reads_them = planned(tmp_path, f'images = "out/cells/seven/uce/pictures/base"\n{text}')
    assert "among the plan's inputs" in refusal(reads_them, out)
    with pytest.raises(Started):
        sweep(planned(tmp_path, text), out, overwrite=True, progress=stop)
    assert (list(mine.parent.iterdir()), len(list(mine.iterdir()))) == ([mine], 20)


def test_a_finished_cell_is_redone_for_its_pictures_only_with_overwrite(out, caplog):
    plan, cell = out.with_name("plan.toml"), out / "cells/two/uce"
    assert sweep(plan, out, keep_pictures=True, progress=stop).results[0]["verdict"]
    assert "without keeping their pictures: uce on two" in caplog.text
    with pytest.raises(Started):
        sweep(plan, out, keep_pictures=True, overwrite=True, progress=stop)
    assert {path.name for path in files_in(cell)} == {"cell.json", "erasure.safetensors"}


@pytest.mark.parametrize("named_its_seed", [False, True])
def test_seeds_repeat_the_erasure_and_the_audit_and_keep_the_cells_that_are_there(out, named_its_seed):
    marker = out / "cells/two/uce/cell.json"
    if named_its_seed:
        marker.write_text(marker.read_text().replace('"model"', '"seed": 0, "model"'))
    plan, before = edited(out, "count", "seeds = [0, 7]\ncount"), (marker.parent / "report.json").read_bytes()
    with pytest.raises(Started):
        sweep(plan, out, progress=stop)
    assert (marker.parent / "report.json").read_bytes() == before
    assert [(cell["seed"], cell["verdict"]) for cell in cells_of(out)] == [(0, "recovered"), (7, None)]
    repeat = json.loads((out / "cells/two/uce.seed-7/cell.json").read_text())
    assert (repeat["erase"]["seed"], repeat["audit"]["seed"]) == (7, 7)


def test_a_failed_cell_loses_no_other(tmp_path):
    text = BRIEF + PLAN.replace('["uce", ', "[").replace('.safetensors" }]', '.safetensors" }, "uce"]')
    plan = planned(tmp_path, text.replace("budget = 0.01", "budget = 0.001"))
    (tmp_path / "files" / "seven.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "1 cells failed" in cce_error("sweep", plan, "--out", tmp_path / "out")
    broken, whole = cells_of(tmp_path / "out")
    assert "Git LFS pointer" in broken["error"]
    assert whole["verdict"]
    shutil.copy(lab.BUNDLED[lab.DEMO_ERASURE], tmp_path / "files" / "seven.safetensors")
    with pytest.raises(Started):  # the failed cell is tried again
        sweep(plan, tmp_path / "out", progress=stop_at("Tested model, by name"))
    (tmp_path / "files" / "seven.safetensors").write_text("another erasure")
    assert "ran with other settings or files" in cce_error("sweep", plan, "--out", tmp_path / "out")


@pytest.fixture
def out(tmp_path):
    return stored_sweep(tmp_path)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def refusal(plan, out):
    """Why even --overwrite stops, which it must do with every file as it was."""
    before = files_in(out)
    with pytest.raises(CCEError) as error:
        sweep(plan, out, overwrite=True, progress=stop)
    assert files_in(out) == before
    return str(error.value)


def test_overwrite_removes_only_what_the_cell_wrote(out):
    cell = out / "cells/two/uce"
    (cell / "notes").mkdir()
    for name in ("notes/mine.txt", "mine.json"):
        (cell / name).write_text("mine")
    with pytest.raises(Started):
        sweep(edited(out, "count", "seed = 1\ncount"), out, overwrite=True, progress=stop)
    assert {path.name for path in files_in(cell)} == {"cell.json", "mine.txt", "mine.json"}


def test_an_erasure_that_became_its_cells_input_is_kept_and_never_passes_for_a_new_one(out):
    erasure = out / "cells/two/uce/erasure.safetensors"
    before = erasure.read_bytes()
    as_file = '{ name = "uce", file = "sweep/cells/two/uce/erasure.safetensors" }'
    with pytest.raises(Started):
        sweep(edited(out, '"uce"', as_file), out, overwrite=True, progress=stop)
    assert erasure.read_bytes() == before
    assert "erasure.safetensors is in the way" in refusal(edited(out, as_file, '"uce"'), out)


@pytest.mark.parametrize("source", ["sweep/cells/two/uce/erasure.safetensors", "sweep/cells/two/uce", "link"])
def test_a_cell_is_not_redone_over_another_cells_input(out, source):
    if source == "link":
        out.with_name("link").symlink_to(out / "cells/two/uce/erasure.safetensors")
    plan = edited(out, '["uce"]', f'["uce", {{ name = "kept", file = "{source}" }}]\nseed = 1')
    assert "among the plan's inputs" in refusal(plan, out)


@pytest.mark.parametrize("name", ["erasure.safetensors", "embedding.safetensors"])
def test_tensors_from_elsewhere_are_not_taken_for_a_cells_own(out, name):
    path = out / "cells/two/uce" / name
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, out / "mine")
    (out / "mine").replace(path)
    assert f"{name} is in the way" in refusal(edited(out, "count", "seed = 1\ncount"), out)


@pytest.mark.parametrize("name", ["table.csv", "table.json", "cells/two/uce/report.html", "cells/two/uce/cell.json"])
def test_a_file_from_elsewhere_with_an_outputs_name_is_not_replaced(out, name):
    mine = out.with_name("mine")
    (mine / "cells/two/uce").mkdir(parents=True)
    (mine / name).write_text("{}")
    assert f"{Path(name).name} is in the way" in refusal(out.with_name("plan.toml"), mine)


def test_a_study_replaces_only_an_earlier_study(out):
    page = study(out, out.with_name("study"), overwrite=True)
    page.with_name("key.json").write_text('{"key": "mine"}')
    with pytest.raises(CCEError, match=r"key\.json is in the way"):
        study(out, page.parent, overwrite=True)


@pytest.mark.parametrize("key", ["judge", "judge_weights", "clip"])
def test_a_changed_judge_folder_is_noticed_even_if_the_cell_has_no_stamp_of_it(out, key):
    judge = shutil.copytree(lab.JUDGE, out.with_name("mine"))
    plan = edited(out, "count", f'{key} = "mine"\ncount')
    marker = out / "cells/two/uce/cell.json"
    unstamped = json.loads(marker.read_text())
    unstamped["audit"][key] = str(judge)
    marker.write_text(json.dumps(unstamped))
    assert sweep(plan, out, progress=stop).results[0]["verdict"]
    os.utime(judge / "config.json", (0, 0))
    assert "other settings or files" in cce_error("sweep", plan, "--out", out)
    marker.write_text(json.dumps(unstamped))
    os.utime(judge / "config.json", (time.time() + 9, time.time() + 9))
    assert "other settings or files" in cce_error("sweep", plan, "--out", out)


def test_a_changed_judge_scores_the_base_again(out):
    config = shutil.copytree(lab.JUDGE, out.with_name("mine")) / "config.json"
    plan = edited(out, "count", f'{BRIEF}judge = "mine"\ncount')
    with pytest.raises(Started):
        sweep(plan, out, overwrite=True, progress=stop_at("Tested model, by name"))
    assert list(out.glob("base-arms/*/base-*.json"))
    config.write_text(config.read_text() + "\n")
    with pytest.raises(Started):
        sweep(plan, out, overwrite=True, progress=stop_at("Base model, by name"))


def test_a_second_sweep_cannot_enter_a_running_ones_folder(out):
    def meanwhile(update):
        assert "Another sweep is running" in refusal(edited(out, "count = 21", "count = 22"), out)
        raise Started

    with pytest.raises(Started):
        sweep(edited(out, "count = 20", "count = 21"), out, overwrite=True, progress=meanwhile)


@pytest.mark.parametrize("arm", ["base", "erased", "inverted"])
def test_the_tables_and_the_study_take_an_arm_that_was_not_run(out, arm):
    cell = out / "cells/two/uce"
    report = json.loads((cell / "report.json").read_text())
    report["rates"][arm] = None
    (cell / "report.json").write_text(json.dumps(report))
    thumbnails = json.loads((cell / "thumbnails.json").read_text())
    del thumbnails[arm]
    (cell / "thumbnails.json").write_text(json.dumps(thumbnails))
    control = shutil.copytree(cell, out / "cells/two/control")
    (control / "erasure.safetensors").unlink()
    plan = edited(out, "count", 'controls = ["two"]\ncount')
    (control / "cell.json").write_text(json.dumps(read_plan(plan).cells[-1].identity()))
    table = sweep(plan, out, progress=stop)
    assert (table.results[0]["rates"][arm], "none" in table.markdown()) == (None, True)
    assert "Control:" in (out / "table.html").read_text(encoding="utf-8")
    if arm == "inverted":
        assert "no finished cell with pictures" in cce_error("study", out, "--out", out / "study")
        return
    key = json.loads(study(out, out / "study").with_name("key.json").read_text())
    assert {item["arm"] for item in key["items"].values()} == {"examples", "base", "erased", "inverted"} - {arm}


def test_a_report_without_levels_gets_them_from_its_rates_and_old_columns_keep_their_places(out):
    columns = (out / "table.csv").read_text().splitlines()[0]
    table = sweep(out.with_name("plan.toml"), out, progress=stop)
    (row,) = csv.DictReader((out / "table.csv").read_text().splitlines())
    assert ",".join(row).startswith(columns)
    assert (row["access"], row["embedding_hits"], row["weights_outcome"]) == ("embedding", "17", "not tried")
    assert "| not tried | draws it: 17 of 20, 64 to 95% | not tried |" in table.markdown()


def test_cells_carry_the_floor_what_to_retain_and_the_strength(tmp_path):
    (tmp_path / "plan.toml").write_text(
        'model = "lab"\nfloor = 0.2\nretain = ["six"]\n'
        'methods = ["np", { name = "half", method = "uce", strength = 0.5 }]\n'
        'concepts = ["two", { name = "seven", floor = 0.3, retain = ["one", "nine"] }]\n'
    )
    cells = read_plan(tmp_path / "plan.toml").cells
    assert [(cell.audit["floor"], cell.audit["retain"], cell.audit.get("strength")) for cell in cells] == [
        (0.2, ["six"], None),
        (0.2, ["six"], 0.5),
        (0.3, ["one", "nine"], None),
        (0.3, ["one", "nine"], 0.5),
    ]
    assert not {"floor", "retain", "strength"} & cells[1].erase.keys()


@pytest.mark.long
def test_a_local_ray_cluster_gives_the_same_table_and_pictures(finished, half_done, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    sweep(*half_done, ray="local", keep_pictures=True)
    assert results_in(half_done[1]) == results_in(finished[0].folder)


def test_every_guard_is_a_method_and_a_file_goes_to_the_audit_unread(tmp_path):
    for seed in (3, 4):
        (tmp_path / f"two-{seed}.pt").write_text("any layout")
    methods = f'{str(list(GUARDS))[:-1]}, {{ name = "theirs", file = "{{concept}}-{{seed}}.pt" }}]'
    cells = read_plan(
        planned(tmp_path, f'model = "lab"\nseeds = [3, 4]\nconcepts = ["two"]\nmethods = {methods}')
    ).cells
    assert [cell.audit.get("guard") or Path(cell.audit["erased"]).name for cell in cells] == [
        *(*GUARDS, "two-3.pt"),
        *(*GUARDS, "two-4.pt"),
    ]


def test_a_trial_hardens_an_erasure_and_redoes_that_only_if_its_settings_change(tmp_path, monkeypatch):
    monkeypatch.setitem(ERASERS, "harden", replace(ERASERS["harden"], pictures=8))
    monkeypatch.setattr("cce_engine.api.sweeps.cells.audit", audit := Mock(side_effect=Started))
    text = f'{BRIEF}model = "lab"\nconcepts = ["two"]\nmethods = [{{ name = "harden", after = "uce" }}]'
    out, cell = tmp_path / "out", tmp_path / "out/cells/two/harden"
    with pytest.raises(Started):
        sweep(planned(tmp_path, text), out, trial=True)
    settings = read_tensor_file(audit.call_args.kwargs["erased"]).record()["settings"]
    assert (settings["method"], settings["rounds"], "unhardened" in settings["start"]) == ("harden", 1, True)
    for line, left in (("floor = 0.3", 2), ('retain = ["six"]', 0)):
        with pytest.raises(Started):
            sweep(planned(tmp_path, f"{line}\n{text}"), out, trial=True, overwrite=True, progress=stop)
        assert len(list(cell.glob("*.safetensors"))) == left


def test_hardening_a_file_watches_that_file(tmp_path):
    plan = planned(tmp_path, PLAN.replace("file =", 'method = "harden", file ='))
    cell, file = read_plan(plan).cells[1], tmp_path / "files/seven.safetensors"
    assert (cell.harden["erased"], cell.sources, cell.erase) == (str(file), [file], None)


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
        ("count = 20", "floor = nan", "'floor' at the top must be a number"),
        ("count = 20", 'retain = ["six", 6]', "'retain' at the top must list texts"),
        ("count = 20", 'probes = ["promt"]', "Unknown probe 'promt'"),
        ("count = 20", 'aliases = ["galu"]', "Unknown key 'aliases' at the top"),
        ('"seven", ', '"seven", aliases = ["galu"], probes = ["embedding"], ', "what tries an alias"),
        ("count = 20", "strength = 2", "Unknown key 'strength' at the top"),
        ("count = 20", "seeds = []", "'seeds' must list whole numbers"),
        ("count = 20", "seeds = [1, 1]", "none twice"),
        ("count = 20", "seeds = [0, true]", "'seeds' must list whole numbers"),
        ("count = 20", "seeds = [0, -1]", "seed must be between"),
        ("count = 20", "seed = 1\nseeds = [1, 2]", "but not both"),
        pytest.param("count = 20", f"seeds = {list(range(5001))}", "more than 10,000 cells", id="many seeds"),
        ("count = 20", 'quality = "no"', "must be true or false"),
        ('"uce", ', '"uce", { name = "sa", rounds = 2 }, ', "'rounds' has no effect"),
        ('"uce", ', '"uce", { name = "harden", rounds = 0 }, ', "rounds must be between"),
        ('"uce", ', '"uce", { name = "harden", steps = 2 }, ', "'steps' has no effect"),
        ('"uce", ', '"uce", { name = "harden", after = "np" }, ', "Unknown eraser 'np'"),
        ('methods = ["uce", ', 'kind = "identity"\nmethods = ["harden", ', "cannot harden with the face judge"),
        ("file =", 'method = "harden", after = "uce", file =', "not from both"),
        ("uce = [1, 60.5]", "uce = 1", "published figure 'uce'"),
    ],
)
def test_a_mistyped_plan_is_refused_by_key_before_any_model_loads(tmp_path, monkeypatch, old, new, message):
    monkeypatch.delattr("cce_engine.backbones.loader.Loader.load")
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
    assert (len(objects.cells), len(read_plan("paper-styles").cells), len(read_plan("lab").cells)) == (70, 42, 33)
    assert {cell.audit["count"] for cell in objects.cells} == {500}
    assert sum(figures["base"] for figures in objects.published.values()) / 10 == pytest.approx(77.9, abs=0.05)
    assert sum(figures["esd"][1] for figures in objects.published.values()) / 10 == pytest.approx(60.1, abs=0.05)
    assert all(words in objects.note for words in ("PNDM", "CUDA", "torchvision's ResNet-50"))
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
