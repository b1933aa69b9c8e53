"""A sweep's spread, ranking, LaTeX and plots, from copies of the stored cell with made-up reports."""

import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sweeping import cells_of, edited, stop, stored_sweep

from cce_engine import study, sweep
from cce_engine.api.sweeps import plots
from cce_engine.api.sweeps.latex import SETTABLE, escaped
from cce_engine.api.sweeps.plan_file import read_plan
from cce_engine.api.sweeps.ranking import HIGHEST, LOWEST, Lead, rank
from cce_engine.api.sweeps.table_files import FOR_PAPER

HOSTILE = r"_[$x^2$ & 100% \input{a} #~<é七"


@pytest.fixture
def out(tmp_path, monkeypatch):
    """Where matplotlib is not installed, which saves a second for each sweep."""
    monkeypatch.delitem(sys.modules, plots.__name__)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    return stored_sweep(tmp_path)


def judged(out, **reports):
    """The stored sweep, with a copy of its cell for each method, whose report has these changes; a list is by seed."""
    reports = {name: each if isinstance(each, list) else [each] for name, each in reports.items()}
    files = ", ".join(f"{{ name = '{name}', file = 'lab-esd-seven' }}" for name in reports if name != "control")
    seeds = list(range(max(map(len, reports.values()))))
    plan = edited(out, '["uce"]', f"[{files}]\nseeds = {seeds}\ncontrols = {['two'] if 'control' in reports else []}")
    for cell in read_plan(plan).cells:
        folder = shutil.copytree(out / "cells/two/uce", cell.folder(out), ignore=shutil.ignore_patterns("erasure.*"))
        report, changes = json.loads((folder / "report.json").read_text()), reports[cell.method][cell.seed]
        rates = {arm: rate | changes.get(arm, {}) for arm, rate in report["rates"].items()}
        (folder / "report.json").write_text(json.dumps(report | {"cce_version": "0.3.0", "rates": rates} | changes))
        (folder / "cell.json").write_text(json.dumps(cell.identity()))
    return sweep(plan, out, progress=stop)


def recovered(access, updates, **more):
    probe = {"effort": {"updates": updates}, "findings": [{"recovers": True, "access": access}]}
    return {"verdict": "recovered", "access": access, "probes": {"any": probe}, **more}


def damage(fall):
    return {"is_found": fall >= 0.2, "is_measured": True, "concepts": [{"fall": fall}]}


@pytest.mark.parametrize(
    ("first", "second", "best", "ranks"),
    [
        (recovered("prompt", 900), recovered("embedding", 8), ["b"], (2, 1)),
        (recovered("embedding", 16), recovered("embedding", 8), ["a"], (1, 2)),
        (recovered("embedding", 8), recovered("embedding", 8), [], (1, 1)),
        (recovered("weights", 60), {"verdict": "not-recovered"}, ["b"], (2, 1)),
        (recovered("prompt", 0), {"verdict": "not-recovered", "cce_version": "0.2.0"}, ["a"], (1, 2)),
        (recovered("prompt", 0), recovered("weights", 60, damage=damage(0.5)), ["a"], (1, 2)),
        (recovered("prompt", 0), {"verdict": "inconclusive"}, ["a"], (1, 2)),
        ({"verdict": "not-erased"}, {"verdict": "model-damaged"}, [], (1, 1)),
        ([{"verdict": "not-erased"}] * 2, [{"verdict": "not-recovered"}, {"verdict": "inconclusive"}], [], (2, 1)),
    ],
)
def test_the_best_method_needs_the_most_access_then_effort_and_is_sound(out, first, second, best, ranks):
    table = judged(out, a=first, b=second)
    assert [cell["method"] for cell in cells_of(out) if cell["is_best"]] == best
    assert table.markdown().count("**best**") == (out / "table.html").read_text("utf-8").count("★") == len(best)
    assert (out / "table.tex").read_text("utf-8").count(r"\bfseries") == len(best)
    ranking = json.loads((out / "table.json").read_text())["ranking"]
    assert {each["method"]: each["rank"] for each in ranking} == dict(zip("ab", ranks, strict=True))


@pytest.mark.parametrize("verdict", ["inconclusive", "recovered", "not-recovered"])
def test_every_table_warns_of_a_control_that_did_not_hold(out, verdict):
    judged(out, a={}, control={"verdict": verdict})
    for name in ("table.html", "table.md", "table.json", "table.tex"):
        assert (f"ended as {verdict}" in (out / name).read_text("utf-8")) == (verdict != "not-recovered")


def test_the_tables_give_the_spread_over_seeds_and_the_study_takes_the_first(out):
    judged(out, a=[{"inverted": {"value": value}} for value in (0.5, 0.7, 0.9)])
    for name in ("table.html", "table.md", "table.tex"):
        assert "70 ± 20" in (out / name).read_text("utf-8").replace(r"$\pm$", "±")
    facts = json.loads((out / "table.json").read_text())
    assert [facts[name]["a"]["inverted"] for name in ("averages", "deviations")] == pytest.approx([0.7, 0.2])
    for seed in (1, 2):
        (out / f"cells/two/a.seed-{seed}/thumbnails.json").write_text("{}")
    key = json.loads(study(out, out / "study").with_name("key.json").read_text())
    assert sum(item["arm"] == "inverted" for item in key["items"].values()) == 10


def test_the_ranking_marks_the_methods_that_its_audits_do_not_separate(out):
    weak, strong = recovered("prompt", 0), recovered("embedding", 8)
    rows = judged(out, weak=[weak] * 6, mixed=[weak, *[strong] * 5], strong=[strong] * 6).ranking_rows
    assert [(row[1], row[2], *row[-2:]) for row in rows[1:]] == [
        ("strong", "embedding (6)", "1 of 1, 2 to 100%", "mixed"),
        ("mixed", "embedding (5), prompt (1)", "5 of 5, 48 to 100%", "any other"),
        ("weak", "prompt (6)", "-", "mixed"),
    ]


AUDITS = st.sampled_from([None, LOWEST, HIGHEST]) | st.tuples(st.integers(1, 3), st.integers(0, 3000))
COLUMNS = st.integers(1, 12).flatmap(
    lambda count: st.fixed_dictionaries({name: st.lists(AUDITS, min_size=count, max_size=count) for name in "abc"})
)


def standings(columns):
    return {each.method: each for each in rank(columns)}


@given(COLUMNS, st.integers(0, 11), st.sampled_from([None, LOWEST]))
def test_a_failed_or_damaged_audit_never_helps_its_method(columns, place, spoiled):
    worse = columns | {"a": list(columns["a"])}
    worse["a"][place % len(worse["a"])] = spoiled
    assert standings(worse)["a"].rank >= standings(columns)["a"].rank
    assert Lead.of(worse["a"], worse["b"]).low <= Lead.of(columns["a"], columns["b"]).low
    if spoiled is None:  # nor is it evidence for a rival
        assert Lead.of(worse["b"], worse["a"]).low <= Lead.of(columns["b"], columns["a"]).low


@given(COLUMNS)
def test_ranks_and_marks_are_mutual_and_ignore_the_plans_order(columns):
    ours, other = standings(columns), standings(dict(reversed(columns.items())))
    for method, standing in ours.items():
        assert (standing.rank, {*standing.not_separated_from}) == (
            other[method].rank,
            {*other[method].not_separated_from},
        )
        assert all(method in ours[near].not_separated_from for near in standing.not_separated_from)


@given(st.integers(0, 30), st.integers(1, 30))
def test_a_leads_interval_is_the_exact_one(wins, losses):
    lead = Lead(wins, wins + losses)
    assert (lead.low, lead.high) == pytest.approx(tuple(binomtest(wins, wins + losses).proportion_ci()), abs=1e-9)


@given(st.lists(st.integers(0, 0x3000).map(chr)).map("".join) | st.text("\\{}$&#^_~%[]*`-'<\n a"))
def test_no_text_is_a_latex_command(text):
    ours = r"\\[#$%&_{}]|\\text(backslash|asciitilde|asciicircum|asciigrave)\{\}|\{[\[*]?\}|\$\\pm\$"
    rest = re.sub(ours, " ", escaped(text))
    assert not re.search(r"[\\{}$&#^_~%\[*`\n]|--|''|<<", rest)
    assert all(map(SETTABLE.match, rest))


def test_the_latex_is_well_formed_and_compiles_where_there_is_a_tex(out):
    letters = "".join(filter(SETTABLE.match, map(chr, range(0x3000))))
    edited(out, "count", f"note = {json.dumps(letters)}\ncount")
    judged(out, **{HOSTILE: [{}, {"verdict": "inconclusive"}], "* b": [{}, {}]})
    text = (out / "table.tex").read_text("utf-8")
    assert r"\_{[}\$x\textasciicircum{}2\$ \& 100\% \textbackslash{}input\{a\} \#\textasciitilde{}<é{[}U+4E03]" in text
    plain = re.sub(r"\\[&{}]", "", text)
    assert (plain.count("{"), plain.count(r"\begin{")) == (plain.count("}"), plain.count(r"\end{"))
    tables = plain.split(r"\begin{table*}")[1:]
    assert [{line.count("&") for line in each.splitlines() if line.endswith(r"\\")} for each in tables] == [{4}, {6}]
    if shutil.which("pdflatex"):
        run = subprocess.run(["pdflatex", "-interaction=nonstopmode", "table.tex"], cwd=out, capture_output=True)
        assert run.returncode == 0, run.stdout.decode(errors="replace")


def test_without_matplotlib_a_sweep_writes_its_tables_and_says_how_to_get_the_plots(out, caplog):
    judged(out, a={})
    assert [name for name in FOR_PAPER if (out / name).exists()] == ["table.tex"]
    assert "pip install matplotlib" in caplog.text


def test_the_plots_show_the_reports_and_give_a_void_audit_no_credit(out, monkeypatch):
    quality = {"distance": 0.25}
    table = judged(out, a={"damage": damage(0.1), "quality": quality}, b=recovered("weights", 9, damage=damage(0.5)))
    monkeypatch.undo()
    searched, damaged = plots.effort(table).axes[0].lines
    rates = dict(searched.get_xydata().tolist())
    assert [rates[updates] for updates in (0, 2, 4, 8, 11)] == [0, 12.5, 87.5, 87.5, 93.75]  # over three attempts
    assert set(damaged.get_ydata()) == {100}
    by_fall, by_distance = plots.damage(table).axes
    assert [each[0].get_xydata().tolist() for each in by_fall.containers] == [[[10, 2]], [[50, 0]]]
    assert by_distance.containers[0][0].get_xydata().tolist() == [[0.25, 2]]
    assert len(plots.grid(table).axes[0].images) == 5


@pytest.mark.filterwarnings("ignore:Glyph")
def test_figures_keep_names_as_text_and_replace_only_the_sweeps_own(tmp_path, monkeypatch, caplog):
    out, mine = stored_sweep(tmp_path), ("table.tex", "effort.pdf")
    for name in mine:
        (out / name).write_text("mine")
    judged(out, **{r"_$\x$ <七": {}})
    assert (out / "grid.pdf").read_bytes().startswith(b"%PDF")
    for name in ("grid.svg", "effort.svg", "damage.svg"):
        assert r"_$\x$ <七" in "".join(ElementTree.parse(out / name).getroot().itertext())
    monkeypatch.setitem(sys.modules, plots.__name__, None)
    sweep(out.with_name("plan.toml"), out, overwrite=True, progress=stop)
    assert {name: (out / name).read_text() for name in FOR_PAPER if (out / name).exists()} == dict.fromkeys(
        mine, "mine"
    )
    assert "effort.pdf is not the sweep's own" in caplog.text
