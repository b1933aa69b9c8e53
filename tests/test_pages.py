"""The report, the sweep's table and the rating page, in a real browser. One small sweep gives all three."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import escape
from pathlib import Path

import pytest
from browser import opened

from cce_engine import audit, lab, make_guard, ratings, study, sweep
from cce_engine.api.repeat import repeating_command
from cce_engine.auditing.arms import Arm
from cce_engine.auditing.report import Report
from cce_engine.files.embeddings import load_embedding

pytestmark = pytest.mark.comfy

MARKUP = "<img src=x onerror=alert(1)> 七"
PLAN = f"""
title = "A <i>small</i> sweep"
note = "Drawn with <b>PNDM</b>."
model = "lab"
budget = 0.02
count = 20
sampling_steps = 3
probes = ["prompt", "completion"]
methods = [{{ name = "{MARKUP}", file = "my files/{{concept}}.safetensors" }}]
concepts = [{{ name = "seven", aliases = ["galu"], published = {{ base = 80 }} }}]
"""
# For each piece of text: its size on the screen, its contrast by WCAG 2, and whether a word of it is broken.
TEXTS = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
    .map((part) => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  const texts = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  while (walker.nextNode()) {
    const node = walker.currentNode, element = node.parentElement, style = getComputedStyle(element);
    if (!node.data.trim() || !element.checkVisibility()) continue;
    const [dark, light] = [style.color, behind(element)].map(luminance).sort((a, b) => a - b);
    const isBroken = !element.closest("pre, code") && [...node.data.matchAll(/[a-z]+/gi)].some((word) => {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      return range.getClientRects().length > 1;
    });
    const size = parseFloat(style.fontSize) * (element.getScreenCTM?.().a ?? 1);
    texts.push({ text: node.data, size, contrast: (light + 0.05) / (dark + 0.05), isBroken });
  }
  return texts;
}"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A user's home folder, with a sweep that was started in work/ from a plan in plans/."""
    home = tmp_path_factory.mktemp("home")
    (home / "plans" / "my files").mkdir(parents=True)
    (home / "work").mkdir()
    shutil.copy(lab.BUNDLED[lab.DEMO_ERASURE], home / "plans" / "my files" / "seven.safetensors")
    (home / "plans" / "plan.toml").write_text(PLAN, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.chdir(home / "work")
        assert not sweep(home / "plans" / "plan.toml", "sweep").failures
        study("sweep", "study")
    return home


@pytest.fixture(scope="module")
def pages(home):
    (report,) = home.rglob("report.html")
    return {"report": report, "table": home / "work/sweep/table.html", "rating": home / "work/study/rating.html"}


@pytest.fixture(scope="module")
def facts(pages):
    return json.loads(pages["report"].with_suffix(".json").read_text("utf-8"))


@pytest.fixture(scope="module")
def browser():
    with opened("about:blank", viewport={"width": 390, "height": 800}) as (page, problems):
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else problems.append(dialog))
        yield page, problems


@pytest.fixture
def visit(browser, pages):
    page, problems = browser

    def visit(name):
        page.goto(pages[name].as_uri())
        return page

    yield visit
    assert not problems


@pytest.fixture
def form(visit):
    visit("rating").evaluate("localStorage.clear()")
    return visit("rating")


def downloaded(page, link, folder):
    with page.expect_download() as download:
        link.click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("name", ["report", "table", "rating"])
def test_a_page_can_be_read_on_a_phone(visit, name, scheme):
    page = visit(name)
    page.emulate_media(color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("[...document.querySelectorAll('.wide')].every(box => box.scrollWidth <= box.clientWidth)")
    assert set(page.evaluate("[...document.images].map(image => image.naturalWidth)")) == {32}
    texts = page.evaluate(TEXTS)
    assert texts
    assert [each for each in texts if each["size"] < 12 or each["contrast"] < 4.5 or each["isBroken"]] == []


def test_the_report_gives_the_answer_then_the_evidence_then_the_advice(visit, facts):
    page = visit("report")
    assert page.inner_text("h1") == facts["answer"]
    assert (page.inner_text("#verdict"), page.inner_text("#prompt")) == ("recovered", facts["prompt"])
    assert MARKUP in page.inner_text("header")
    assert page.locator(".outcome").all_inner_texts() == [level["outcome"].capitalize() for level in facts["levels"]]
    assert [card.locator("img").count() for card in page.locator(".level").all()] == [4, 4, 0]
    assert page.inner_text("[data-arm=inverted] .rate b") == f"{facts['rates']['inverted']['value']:.0%}"
    assert page.locator("#damage tr").count() == 5
    tops = [page.locator(part).bounding_box()["y"] for part in ("h1", "#levels", "[data-arm=base]", "#advice")]
    assert tops == sorted(tops)


def test_a_probe_that_decides_nothing_stands_apart_beside_the_base(visit, facts):
    page, (found,) = visit("report"), facts["probes"]["completion"]["findings"]
    shown = [arm.get_attribute("data-arm") for arm in page.locator("#comparisons .arm").all()]
    assert shown == [found["name"], found["base"]]
    assert page.locator("body").inner_text().count(found["label"]) == 2


def test_the_embedding_downloads_from_the_page_alone_and_from_a_hosts_frame(visit, pages, tmp_path):
    page, saved = visit("report"), pages["report"].with_name("embedding.safetensors").read_bytes()
    alone = downloaded(page, page.locator("#download"), tmp_path)
    assert (alone.name, alone.read_bytes()) == ("seven.safetensors", saved)
    framed = f'<iframe sandbox="allow-downloads" srcdoc="{escape(pages["report"].read_text("utf-8"))}"></iframe>'
    (tmp_path / "host.html").write_text(f'<meta charset="utf-8">{framed}', "utf-8")
    page.goto((tmp_path / "host.html").as_uri())
    assert downloaded(page, page.frame_locator("iframe").locator("#download"), tmp_path).read_bytes() == saved


def test_the_printed_command_repeats_the_audit_and_names_no_home(visit, home, pages, facts):
    command = visit("report").inner_text("#command")
    assert str(home) not in pages["report"].read_text("utf-8") + json.dumps(facts)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(command, shell=True, check=True, cwd=home / "work", env=os.environ | {"HOME": home, "PATH": path})
    again = json.loads((pages["report"].parent / "again" / "report.json").read_text("utf-8"))
    assert again["rates"] == facts["rates"]


def test_a_command_keeps_a_users_path_apart_from_a_bundled_name_and_finds_a_free_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "again").mkdir()
    (tmp_path / "again" / "report.json").touch()
    given = {"model": Path("lab"), "concept": "it's", "out": ".", "options": {"guard": make_guard("np", "x y")}}
    assert repeating_command(audit, given) == (
        """cce audit --model ./lab --concept 'it'"'"'s' --out ./again_2 --seed 0 --guard np --guard-concept 'x y'"""
    )


@pytest.fixture
def report(facts, pages, tmp_path):
    embedding = load_embedding(pages["report"].with_name("embedding.safetensors"))
    arms = {name: Arm([True], label=name) for name, rate in facts["rates"].items() if rate}
    return Report(facts, arms, embedding, tmp_path)


def test_the_summary_has_the_answer_the_levels_and_the_advice_and_no_control_character(report, facts):
    lines = replace(report, facts=facts | {"prompt": "a\x1b[2J\nb\u202e"}).summary().split("\n")
    assert lines[:2] == ["Verdict: recovered", facts["answer"]]
    assert r"The prompt that was found: a\x1b[2J\nb\u202e" in lines
    for line, level in zip(lines[-4:-1], facts["levels"], strict=True):
        assert line.startswith(f"{level['who']}: {level['outcome']}")
    assert lines[-1].endswith(facts["advice"])


def test_a_private_report_holds_no_embedding_and_a_guard_is_explained_as_text(report, facts):
    replace(report, facts=facts | {"pixelated": True, "guard": make_guard("np", MARKUP).facts()}).write(False)
    page = (report.folder / "report.html").read_text("utf-8")
    assert ("base64" in page, MARKUP in page, escape(MARKUP) in page) == (False, False, True)
    assert "Negative Prompt (np)" in page


def test_the_table_shows_each_level_and_links_to_a_report_that_links_back(visit, pages, facts):
    page = visit("table")
    assert (page.inner_text("h1"), page.inner_text("#note")) == ("A <i>small</i> sweep", "Drawn with <b>PNDM</b>.")
    cell = page.locator("tbody td").last
    assert "Least access:\nprompt" in cell.inner_text()
    assert cell.locator(".level b").all_inner_texts()[::2] == ["yes", "not tried"]
    for shown, level in zip(cell.locator(".level").all(), facts["levels"], strict=True):
        rate = facts["rates"].get(level["arm"])
        assert not rate or f"{rate['hits']} of {rate['count']}, {100 * rate['low']:.0f} to" in shown.inner_text()
    assert cell.locator("img").count() == 2
    assert cell.locator("a").evaluate("link => getComputedStyle(link).textDecorationLine") == "underline"
    cell.locator("a").click()
    page.wait_for_url(pages["report"].as_uri())
    page.get_by_text("The sweep's table").click()
    page.wait_for_url(pages["table"].as_uri())


def test_a_reload_keeps_the_rater_and_the_answers(form):
    form.keyboard.type("415")
    before = form.evaluate("sheet"), form.get_attribute("#picture", "src")
    form.reload()
    assert (form.evaluate("sheet"), form.get_attribute("#picture", "src")) == before
    assert form.inner_text("#count").startswith("Picture 4 of")


def test_only_ratings_that_were_meant_are_recorded(form):
    form.dblclick("#scale [value='2']")
    for key in ("Space", "Enter", "Control+3", "Alt+3", "Meta+3", "4", "5"):
        form.keyboard.press(key)
    form.dblclick("#back")
    form.keyboard.press("Space")
    form.press("#scale [value='1']", "Enter")  # as someone does who has no mouse
    assert form.evaluate("sheet.ratings") == ["2", "4", "1"]


def test_a_blind_study_comes_back_as_means(form, pages, tmp_path):
    assert not re.search("onerror|seven|inverted", re.sub(r"base64,[^\"]+", "", pages["rating"].read_text("utf-8")))
    key_file = pages["rating"].with_name("key.json")
    key, orders, files = json.loads(key_file.read_text("utf-8"))["items"], [], []
    for high in "45":
        orders.append(form.evaluate("sheet.order"))
        answers = "".join("1" if key[item]["arm"] == "erased" else high for item in orders[-1])
        form.keyboard.type(answers[:-1] + "3")
        form.click("#back")
        form.keyboard.type(answers[-1])
        files.append(downloaded(form, form.locator("#save"), tmp_path))
        form.click("#restart")
    assert orders[0] != orders[1]
    means = {row["arm"]: (row["mean"], row["raters"]) for row in ratings(key_file, files)}
    assert means == {"erased": (1, 2), "inverted": (4.5, 2), "base": (4.5, 2), "examples": (4.5, 2)}
