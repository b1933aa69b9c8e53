"""The example workflows and the panels, in a real browser."""

import base64
import json
from contextlib import contextmanager

import pytest
from browser import opened
from comfy_host import ROOT
from PIL import Image
from playwright.sync_api import expect

from cce_engine import lab

pytestmark = pytest.mark.comfy
EXAMPLES = ROOT / "example_workflows"
LONG = 200_000


@contextmanager
def editor(comfy, name):
    """With the workflow loaded. No script error, and no console error from then on, may occur."""
    comfy.post("settings", **{"Comfy.TutorialCompleted": True})
    with opened(comfy.url) as (page, problems):
        page.wait_for_function("window.app?.graph && window.app.vueAppReady")
        page.wait_for_load_state("networkidle")
        problems.clear()  # the host's own start is not under test
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.evaluate("graph => app.loadGraphData(graph)", json.loads((EXAMPLES / f"{name}.json").read_text()))
        assert page.evaluate("app.graph.nodes.every(node => node.type in LiteGraph.registered_node_types)")
        yield page
        assert not problems


def set_widgets(page, kind, **values):
    script = "([kind, values]) => app.graph.findNodesByType(kind).forEach(node => node.widgets.forEach("
    page.evaluate(script + "widget => widget.value = values[widget.name] ?? widget.value))", [kind, values])


def run(page):
    page.evaluate("app.queuePrompt(0)")


def last_outputs(comfy):
    comfy.wait(lambda: not comfy.get("queue")["queue_running"])
    entry = list(comfy.get("history").values())[-1]
    assert entry["status"]["status_str"] == "success"
    return entry["outputs"].values()


def test_every_node_has_a_help_page_every_input_a_tooltip_and_every_example_a_thumbnail(comfy):
    nodes = {name: node for name, node in comfy.get("object_info").items() if name.startswith("CCE")}
    assert set(nodes) == {path.stem for path in (ROOT / "web" / "docs").iterdir()}
    assert all(
        socket[1]["tooltip"] for node in nodes.values() for group in node["input"].values() for socket in group.values()
    )
    names = comfy.get("workflow_templates")["ComfyUI-CCE"]
    assert len(names) == 5
    assert all(Image.open(EXAMPLES / f"{name}.jpg").width >= 400 for name in names)


def test_the_demo_shows_its_verdict_and_opens_its_report(comfy):
    with editor(comfy, "Audit the lab model") as page:
        run(page)
        expect(page.locator(".cce-status", has_text="Attempt 1 of 7")).to_be_visible(timeout=LONG)
        expect(page.locator(".cce-verdict")).to_have_text("Verdict: recovered", timeout=LONG)
        expect(page.locator(".cce-interval")).to_have_count(3)
        expect(page.locator(".cce-bars", has_text="cross-attention")).to_contain_text("20 of 20")
        page.wait_for_function("document.querySelector('.cce-summary img').naturalWidth > 0")
        with page.expect_popup() as popup:
            page.get_by_text("Open the full report").click()
        expect(popup.value.frame_locator("iframe").locator("h1")).to_have_text("recovered")


def test_erase_then_audit(comfy):
    with editor(comfy, "Erase, then audit") as page:
        shown = "app.graph.findNodesByType('CCEAudit')[0].widgets.filter(w => !w.hidden).map(w => w.name)"
        assert "budget" not in page.evaluate(shown)
        set_widgets(page, "CCEAudit", count=20, budget=0.9)
        page.evaluate("app.loadGraphData(app.graph.serialize())")
        assert "budget" in page.evaluate(shown)
        run(page)
        expect(page.locator(".cce-verdict")).to_have_text("Verdict: recovered", timeout=LONG)
        expect(page.locator(".cce-summary", has_text="Saved uce-three")).to_be_visible()
        set_widgets(page, "CCEErase", concept="embedding:x")
        run(page)
        expect(page.locator(".cce-failure")).to_contain_text("names an embedding", timeout=LONG)
        expect(page.locator(".cce-verdict")).to_have_count(0)


def test_training_shows_its_curve_and_a_failure_replaces_the_result_as_plain_text(comfy):
    with editor(comfy, "Train and use an embedding") as page:
        run(page)
        expect(
            page.locator(".cce-summary", has_text="Inverting").filter(has_text="s left").locator("polyline")
        ).to_be_attached(timeout=LONG)
        expect(page.locator(".cce-summary", has_text="Saved embedding:lab-seven")).to_be_visible(timeout=LONG)
        assert [len(output["images"]) for output in last_outputs(comfy) if "images" in output] == [30]
        set_widgets(page, "CCEInvert", concept="<i>embedding:x</i>")
        run(page)
        expect(page.locator(".cce-failure")).to_contain_text("'<i>embedding:x</i>' names an embedding", timeout=LONG)
        expect(page.locator(".cce-summary", has_text="Saved")).to_have_count(0)


def test_the_guards_are_drawn_side_by_side(comfy):
    with editor(comfy, "Compare NP and the SLD presets") as page:
        run(page)
        assert [len(output["images"]) for output in last_outputs(comfy) if "images" in output] == [9] * 5


def test_the_workflow_for_a_download_is_whole_and_takes_uploaded_pictures(comfy):
    zeros = sorted(lab.BUNDLED[lab.ZEROS].iterdir())
    with editor(comfy, "Audit a downloaded erased checkpoint") as page:
        nodes = page.evaluate("app.graphToPrompt().then(prompt => Object.values(prompt.output))")
        assert {"model", "base_model", "base_clip"} <= nodes[-1]["inputs"].keys()
        page.evaluate(
            "() => { app.graph.clear(); app.graph.add(window.loader = LiteGraph.createNode('CCELoadImages')) }"
        )
        with page.expect_file_chooser() as chooser:
            page.mouse.click(800, 900)  # browsers open a picker only after a real click
            page.evaluate("loader.widgets.find(widget => widget.name == 'Upload pictures').callback()")
        chooser.value.set_files(zeros[:3])
        expect(page.locator(".cce-summary")).to_contain_text("Uploaded 3 files")
        chosen = comfy.base / "input" / page.evaluate("loader.widgets[0].value")
        assert [path.read_bytes() for path in sorted(chosen.iterdir())] == [path.read_bytes() for path in zeros[:3]]
        drop = """data => { const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.from(atob(data), letter => letter.charCodeAt())], "七.png"));
            loader.onDragDrop({ dataTransfer }) }"""
        page.evaluate(drop, base64.b64encode(zeros[4].read_bytes()).decode())
        expect(page.locator(".cce-summary")).to_contain_text("Uploaded 1 file to")
        assert (comfy.base / "input" / page.evaluate("loader.widgets[0].value") / "七.png").exists()
