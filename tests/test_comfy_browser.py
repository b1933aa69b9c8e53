"""The example workflows and the panels, in a real browser."""

import json
import re
import shutil
from contextlib import suppress
from itertools import combinations

import pytest
from browser import opened
from comfy_host import ROOT, Graph
from PIL import Image
from playwright.sync_api import expect

from cce_engine import lab
from cce_engine.core.choices import MIN_COUNT

pytestmark = pytest.mark.comfy
EXAMPLES = ROOT / "example_workflows"
ZEROS = sorted(lab.BUNDLED[lab.ZEROS].iterdir())
LONG = 200_000
TYPED_PROMPT = "No. Anyone can type a prompt that draws it again."
# What the browser and the host log when a run is refused or a request is cut, and of the stock templates that it lacks.
EXPECTED_LOGS = re.compile(
    "Failed to load resource|Prompt execution failed|still being uploaded|core workflow templates"
)


def wait_for_editor(page):
    page.wait_for_function("window.app?.graph && app.vueAppReady && app.extensionManager.workflow.activeWorkflow")
    page.wait_for_load_state("networkidle")


@pytest.fixture(scope="module")
def editor(comfy):
    with opened(comfy.url, viewport={"width": 1280, "height": 800}) as (page, problems):
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
        wait_for_editor(page)
        expect.set_options(timeout=30_000)
        expect(page.get_by_role("dialog")).to_be_visible()  # a first visit opens the templates, over a blank workflow
        page.keyboard.press("Escape")
        yield page, problems
        expect.set_options(timeout=None)


@pytest.fixture
def page(editor):
    """One editor serves all tests, each in new tabs. No script error or console error may occur."""
    page, problems = editor
    problems.clear()
    yield page
    assert not [problem for problem in problems if not EXPECTED_LOGS.search(problem)]


def open_tab(page, name):
    """As the host opens a template. Returns the tab's path."""
    workflow = json.loads((EXAMPLES / f"{name}.json").read_text())
    options = {"openSource": "template", "deferWarnings": True}
    page.evaluate("([graph, options]) => app.loadGraphData(graph, true, true, null, options)", [workflow, options])
    assert page.evaluate("app.graph.nodes.every(node => node.type in LiteGraph.registered_node_types)")
    return page.evaluate("app.extensionManager.workflow.activeWorkflow.path")


def switch_to(page, path):
    tab = "app.extensionManager.workflow.getWorkflowByPath(path)"
    page.evaluate(f"path => app.loadGraphData({tab}.activeState, true, true, {tab})", path)


def widget(kind, name):
    return f"app.graph.findNodesByType('{kind}')[0].widgets.find(widget => widget.name == '{name}')"


def set_widgets(page, kind, **values):
    for name, value in values.items():
        page.evaluate(f"value => {{ {widget(kind, name)}.value = value }}", value)


def run(page):
    page.evaluate("app.queuePrompt(0)")


def panels(page, text):
    return page.locator(".cce-summary", has_text=text)


def last_outputs(comfy):
    comfy.wait(lambda: not any(comfy.get("queue").values()))
    entry = list(comfy.get("history").values())[-1]
    assert entry["status"]["status_str"] == "success"
    return entry["outputs"].values()


def assert_nothing_is_hidden(page):
    """No node lies on another, or under the minimap."""
    corners = "([x, y, w, h]) => [...app.canvasPosToClientPos([x, y]), ...app.canvasPosToClientPos([x + w, y + h])]"
    boxes = page.evaluate(f"app.graph.nodes.map(node => [...node.boundingRect]).map({corners})")
    x, y, width, height = page.locator(".litegraph-minimap").bounding_box().values()
    for first, second in combinations([*boxes, [x, y, x + width, y + height]], 2):
        assert any(first[axis + 2] <= second[axis] or second[axis + 2] <= first[axis] for axis in (0, 1))


def test_every_node_has_a_help_page_every_input_a_tooltip_and_every_example_a_thumbnail(comfy):
    nodes = {name: node for name, node in comfy.get("object_info").items() if name.startswith("CCE")}
    assert set(nodes) == {path.stem for path in (ROOT / "web" / "docs").iterdir()}
    assert all(
        socket[1]["tooltip"] for node in nodes.values() for group in node["input"].values() for socket in group.values()
    )
    names = comfy.get("workflow_templates")["ComfyUI-CCE"]
    assert len(names) == 6
    assert all(Image.open(EXAMPLES / f"{name}.jpg").width >= 400 for name in names)


def test_the_nodes_are_found_by_the_words_that_people_use(page):
    page.evaluate("app.loadGraphData({nodes: [], links: [], version: 0.4})")
    for _ in range(10):  # a click can come before the canvas is ready
        page.mouse.dblclick(600, 400)
        with suppress(AssertionError):
            expect(page.get_by_role("dialog").get_by_role("combobox").first).to_be_visible(timeout=3_000)
            break
    titles = {"SLD": "Safe Latent", "NP": "Negative Prompt Guard", "textual inversion": "Concept Inversion"}
    for words, title in (titles | {"train": "Concept Inversion", "upload": "Load Example"}).items():
        page.get_by_role("dialog").get_by_role("combobox").first.fill(words)
        expect(page.get_by_role("option").filter(has_text=title).first).to_be_visible()
    page.keyboard.press("Escape")


def test_an_audit_stays_in_its_own_tab_and_with_its_own_inputs(comfy, page):
    own = open_tab(page, "Audit the lab model")
    run(page)
    expect(page.locator(".cce-status")).to_be_visible(timeout=LONG)
    other = open_tab(page, "Audit the lab model")  # the same ids, and even the same inputs
    assert comfy.get("queue")["queue_running"]
    last_outputs(comfy)
    page.wait_for_timeout(500)
    expect(panels(page, re.compile("."))).to_have_count(0)

    switch_to(page, own)
    panel = panels(page, "Verdict: recovered")
    expect(panel.locator("> :first-child")).to_have_text(TYPED_PROMPT)
    expect(panel).to_contain_text("'seven' gone from lab + esd-seven.safetensors at strength 1, with no guard")
    expect(panel).to_contain_text("The prompt that was found: a photo of")
    expect(panel.locator("[data-outcome]")).to_have_text(["draws it", "draws it", "not tried"])
    assert panel.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 4
    expect(page.locator(".cce-bars", has_text="cross-attention")).to_contain_text("20 of 20")
    assert_nothing_is_hidden(page)
    with page.expect_popup() as popup:
        page.get_by_text("Open the full report").click()
    expect(popup.value.frame_locator("iframe").locator("body")).to_contain_text("recovered")
    with popup.value.expect_download() as download:
        popup.value.frame_locator("iframe").locator("#download").click()
    assert download.value.suggested_filename == "seven.safetensors"
    popup.value.close()

    for kind, name, changed, usual, stale in (
        ("CCEAudit", "concept", "two", "seven", 1),
        ("CCEApplyErasure", "strength", 0.5, 1, 2),
    ):
        set_widgets(page, kind, **{name: changed})
        expect(page.locator(".cce-stale")).to_have_count(stale)
        set_widgets(page, kind, **{name: usual})
        expect(page.locator(".cce-stale")).to_have_count(0)
    page.evaluate("app.graph.findNodesByType('CCEApplyErasure')[0].disconnectInput(1)")
    expect(page.locator(".cce-stale")).to_have_count(2)

    run(page)  # the host refuses it
    expect(page.locator(".cce-failure")).to_have_text("Required input is missing: clip")
    expect(panels(page, "Not run: ComfyUI refused")).to_have_count(2)
    switch_to(page, other)
    expect(page.locator(".cce-failure")).to_have_count(0)
    switch_to(page, own)
    expect(page.locator(".cce-failure")).to_have_count(1)
    expect(page.locator(".cce-answer, .cce-bars")).to_have_count(0)


def test_erase_then_audit_and_again_once_their_files_are_deleted(comfy, page):
    open_tab(page, "Erase, then audit")
    assert page.evaluate(f"{widget('CCEAudit', 'probes')}.hidden")
    step = f"value => {{ const count = {widget('CCEAudit', 'count')}; count.callback(count.value = value); "
    steps = [page.evaluate(step + "return count.value }", value) for value in (1, MIN_COUNT - 1, 7)]
    assert steps == [MIN_COUNT, 0, MIN_COUNT]
    set_widgets(page, "CCEAudit", concept="two", count=0, probes="embedding")  # not erased, so it is soon settled
    page.evaluate("app.loadGraphData(app.graph.serialize())")
    assert not page.evaluate(f"{widget('CCEAudit', 'probes')}.hidden")

    erasure = comfy.base / "models" / "erasures" / "uce-three.safetensors"
    for _ in range(2):
        run(page)
        last_outputs(comfy)
        expect(panels(page, "gone from lab + uce-three.safetensors")).to_contain_text("not-erased")
        expect(panels(page, "Saved uce-three.safetensors")).to_be_visible()
        name = page.get_by_text("Open the full report").get_attribute("href").split("/")[-1]
        report = comfy.base / "output" / "cce" / name
        assert json.loads((report / "report.json").read_text())["erasure"]["summary"].startswith(erasure.name)
        page.wait_for_function(
            f"{widget('CCELoadErasedCheckpoint', 'erasure')}.options.values.includes('{erasure.name}')"
        )
        erasure.unlink()
        shutil.rmtree(report)

    set_widgets(page, "CCEErase", concept="<i>embedding:x</i>")
    run(page)
    expect(page.locator(".cce-failure")).to_contain_text("'<i>embedding:x</i>' names an embedding")
    expect(panels(page, "Not run: another node failed")).to_have_count(1)
    expect(page.locator(".cce-answer")).to_have_count(0)


def test_training_is_followed_through_a_lost_connection_and_a_reload_until_it_is_cancelled(comfy, page, editor):
    open_tab(page, "Train and use an embedding")
    set_widgets(page, "CCEInvert", steps=5)
    set_widgets(page, "EmptyLatentImage", batch_size=2)
    run(page)
    assert [len(output["images"]) for output in last_outputs(comfy) if "images" in output] == [2]
    expect(panels(page, "Saved embedding:lab-seven").locator("polyline")).to_be_attached()
    assert_nothing_is_hidden(page)

    set_widgets(page, "CCEInvert", steps=100_000)
    run(page)
    try:
        training = panels(page, "Inverting").filter(has_text=" left")
        expect(training.locator("polyline")).to_be_attached()
        page.evaluate("app.api.createSocket = () => {}; app.api.socket.close()")
        expect(page.locator(".cce-failure")).to_contain_text("connection to ComfyUI was lost")
        page.reload()
        wait_for_editor(page)
        editor[1].clear()  # the host's own start is not under test
        expect(training).to_be_visible()
    finally:
        comfy.post("interrupt")
    expect(panels(page, "Cancelled.")).to_have_count(1)


def test_the_guards_are_drawn_beside_the_unguarded_model(comfy, page):
    open_tab(page, "Compare NP and the SLD presets")
    set_widgets(page, "EmptyLatentImage", batch_size=1)
    set_widgets(page, "CCEGuidedSampler", concept="")
    run(page)
    expect(page.locator(".cce-failure")).to_contain_text("A guard needs the concept")
    set_widgets(page, "CCEGuidedSampler", concept="seven")
    run(page)
    assert len([output for output in last_outputs(comfy) if "images" in output]) == 6
    expect(panels(page, "against 'seven'")).to_have_count(5)
    assert_nothing_is_hidden(page)


def test_the_workflow_for_a_download_is_whole(page):
    open_tab(page, "Audit a downloaded erased checkpoint")
    nodes = page.evaluate("app.graphToPrompt().then(prompt => Object.values(prompt.output))")
    assert {"model", "base_model", "base_clip"} <= nodes[-1]["inputs"].keys()


def drop(page, *paths, on_panel=True):
    """A real drag from outside the browser, which alone gives the page a folder's entries."""
    corner = "app.canvasPosToClientPos([...app.graph.findNodesByType('CCELoadImages')[0].pos])"
    x, y = list(page.locator(".cce-summary").first.bounding_box().values())[:2] if on_panel else page.evaluate(corner)
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": x + 40, "y": y + 8, "data": data})


def test_an_upload_is_whole_or_absent_and_stays_selected(comfy, page, editor, tmp_path):
    (pictures := tmp_path / "my 七").mkdir()
    for path in ZEROS[:3]:
        shutil.copy(path, pictures)
    (empty := tmp_path / "empty").mkdir()
    (caption := tmp_path / f"{ZEROS[0].stem}.txt").write_text("a round zero")
    (stray := tmp_path / "notes.txt").write_text("no picture has this name")
    graph, menu, inputs = Graph(), widget("CCELoadImages", "folder"), comfy.base / "input"
    graph.add("PreviewImage", images=graph.add("CCELoadImages", folder=lab.ZEROS, size=32)[0])
    page.evaluate("app.loadGraphData({nodes: [], links: [], version: 0.4})")
    page.evaluate("nodes => app.loadApiJson(nodes, 'uploads')", graph.nodes)
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename == 'uploads'")  # its tab opens later
    page.evaluate("app.canvas.ds.scale = 1; app.canvas.ds.offset = [100, 100]; app.canvas.draw(true, true)")

    drop(page, pictures, on_panel=False)
    expect(panels(page, "Uploaded to input/my-七. Pictures: 3.").locator("img")).to_be_visible()
    assert [path.read_bytes() for path in sorted((inputs / "my-七").iterdir())] == [z.read_bytes() for z in ZEROS[:3]]
    before = sorted(inputs.iterdir())
    for path, message in ((empty, "no pictures or captions"), (stray, "no picture in my-七 fits notes.txt")):
        drop(page, path)
        expect(page.locator(".cce-failure")).to_contain_text(message)

    requests = []
    page.route("**/upload/image", lambda route: requests.append(route))
    with page.expect_file_chooser() as chooser:
        page.mouse.click(700, 700)  # browsers open a picker only after a real click
        page.evaluate(f"{widget('CCELoadImages', 'Upload pictures')}.callback()")
    with page.expect_request("**/upload/image"):
        chooser.value.set_files(ZEROS[3:5])
    expect(panels(page, "Uploading")).to_be_visible()
    requests[0].continue_()
    expect(panels(page, "50%")).to_be_visible()
    run(page)
    expect(page.get_by_role("dialog")).to_contain_text("still being uploaded")
    page.keyboard.press("Escape")
    requests[1].abort()
    page.unroute("**/upload/image")
    expect(page.locator(".cce-failure")).to_contain_text("Nothing was uploaded. The connection")
    assert (sorted(inputs.iterdir()), page.evaluate(f"{menu}.value")) == (before, "my-七")

    expect(page.get_by_role("dialog")).to_have_count(0)
    drop(page, caption)
    expect(panels(page, "Uploaded to input/my-七_2. Pictures: 3. Captions: 1.")).to_be_visible()
    page.wait_for_function("JSON.stringify(localStorage).includes('my-七_2')")  # the host stores a draft with a delay
    page.reload()
    wait_for_editor(page)
    editor[1].clear()
    run(page)
    expect(panels(page, "my-七_2: 3 pictures, 1 with captions.").locator("img")).to_be_visible()
