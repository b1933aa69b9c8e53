"""The pack as a guest in a real ComfyUI, and under workflows that mean harm."""

import pytest
import requests
import torch
from comfy_host import Graph, NodeError, to_images
from safetensors.torch import load_file, save_file

from cce_engine import lab
from cce_engine.files.embeddings import Embedding

pytestmark = pytest.mark.comfy
OUTSIDE = ["../secret", "..\\secret", "/etc", "C:\\Windows", "someone/repository", "lab/../lab"]


def test_twenty_runs_leave_no_more_tensors_than_two(comfy, sevens):
    alive = []
    for seed in range(20):
        graph = Graph()
        word = graph.invert(*graph.lab(), comfy.give(graph, to_images(sevens.pictures[:2])), steps=2, seed=seed)[0]
        counted = {"alive": graph.add("ProbeTensors", nonce=word)[0]} if seed in (1, 19) else {}
        alive.append(comfy.run(graph, **counted).get("alive"))
    assert 0 < alive[19] <= alive[1]


@pytest.mark.parametrize("name", OUTSIDE)
@pytest.mark.parametrize("field", ["model", "erasure", "folder", "judge", "prompts"])
def test_a_name_from_a_workflow_reaches_nothing_outside_the_menus(comfy, field, name):
    graph = Graph()
    given = {field: comfy.give(graph, name)}  # on a wire, which the host does not check against the menu
    if field == "folder":
        wanted = graph.add("CCELoadImages", size=32, **given)[0]
    elif field in ("model", "erasure"):
        wanted = graph.add("CCELoadErasedCheckpoint", **{"model": "lab", "erasure": "none"} | given)[3]
    else:
        wires = dict(zip(("model", "clip", "vae"), graph.lab(), strict=True))
        wanted = graph.add("CCEAudit", **wires, concept="seven", kind="object", count=20, seed=0, **given)[0]
    with pytest.raises(NodeError, match=r"not in the host's folders|Unknown judge"):
        comfy.run(graph, wanted=wanted)


@pytest.mark.parametrize("name", [*OUTSIDE[:4], "<b>七</b>", "NUL"])
def test_a_name_from_a_workflow_writes_only_into_the_hosts_folder(comfy, sevens, name):
    graph, before = Graph(), set(comfy.base.rglob("*.safetensors"))
    images = comfy.give(graph, to_images(sevens.pictures[:1]))
    _, clip, prompt, _ = graph.invert(*graph.lab(), images, steps=1, name=name, seed=sum(name.encode()))
    comfy.run(graph, states=graph.encode(clip, prompt))
    (new,) = set(comfy.base.rglob("*.safetensors")) - before
    assert new.parent == comfy.base / "models" / "embeddings"


def test_the_report_route_serves_reports_only_and_runs_no_script(comfy):
    for folder in ("output/cce/七 #1", "output"):
        (comfy.base / folder).mkdir(parents=True, exist_ok=True)
        (comfy.base / folder / "report.html").write_text("<h1>ok</h1>")
    found, *refused = (
        requests.get(f"{comfy.url}/api/cce/reports/{name}", timeout=60)
        for name in (requests.utils.quote("七 #1"), "%2E%2E%2F", "..%5C", "*")
    )
    assert '<iframe sandbox="allow-downloads" title="Report" srcdoc="&lt;h1&gt;ok&lt;/h1&gt;"' in found.text
    assert [answer.status_code for answer in refused] == [404] * 3


def test_the_upload_route_takes_only_what_was_uploaded_and_writes_only_into_the_input_folder(comfy):
    def upload(picture, name, staged="cce-upload-1"):
        fields = {"type": "temp", "subfolder": "cce-upload-1"}
        requests.post(f"{comfy.url}/upload/image", fields, files={"image": ("a.png", picture)}, timeout=60)
        return comfy.post("cce/uploads", staged=staged, name=name, selected="")

    zero, before = next(lab.BUNDLED[lab.ZEROS].iterdir()).read_bytes(), set((comfy.base / "input").iterdir())
    assert upload(zero, "a", staged="../output").status_code == comfy.post("cce/uploads").status_code == 400
    assert upload(zero, "../outside").json()["folder"] == "outside"
    assert "Cannot read the picture a.png" in upload(b"no picture", "damaged").text
    assert set((comfy.base / "input").iterdir()) - before == {comfy.base / "input" / "outside"}


def test_a_changed_erasure_is_read_again(comfy):
    tensors, shown = load_file(lab.BUNDLED[lab.DEMO_ERASURE]), []
    for count in (2, 3):
        save_file(dict(list(tensors.items())[:count]), comfy.base / "models" / "erasures" / "changing.safetensors")
        graph = Graph()
        loaded = graph.add("CCELoadErasedCheckpoint", model="lab", erasure="changing.safetensors")[3]
        model, clip, _ = graph.lab()
        applied = graph.add("CCEApplyErasure", model=model, clip=clip, erasure="changing.safetensors")[2]
        result = comfy.run(graph, loaded=loaded, applied=applied)
        shown += [f"{count} tensors changed" in result[name] for name in ("loaded", "applied")]
    assert shown == [True] * 4


def test_every_clip_of_ours_catches_a_dropped_embedding_and_keeps_odd_names_working(comfy):
    Embedding("<odd>", torch.ones(1, 64)).save(comfy.base / "models" / "embeddings" / "odd+1!.safetensors")
    for patched in (False, True):
        graph = Graph()
        model, clip, _ = graph.lab()
        stock = graph.add("ProbeUnchecked", clip=clip)[0]
        if patched:
            clip = graph.add("CCEApplyErasure", model=model, clip=stock, erasure=lab.DEMO_ERASURE)[1]
        prompt = "a (embedding:odd+1!:1.2) two"
        result = comfy.run(graph, ours=graph.encode(clip, prompt), stock=graph.encode(stock, prompt))
        assert torch.equal(result["ours"][0][0], result["stock"][0][0])
        with pytest.raises(NodeError, match="embedding:absent, but no readable"):
            comfy.run(graph, states=graph.encode(clip, "a embedding:absent"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"concept": "embedding:x"}, "only plain words"), ({"prompt": "{} embedding:absent"}, "no readable embedding")],
)
def test_an_embedding_in_the_trainers_own_text_is_caught(comfy, sevens, inputs, message):
    graph = Graph()
    graph.invert(*graph.lab(), comfy.give(graph, to_images(sevens.pictures[:1])), **inputs)
    with pytest.raises(NodeError, match=message):
        comfy.run(graph)


def test_a_folder_too_large_for_a_wire_is_refused(comfy):
    from PIL import Image

    (folder := comfy.base / "input" / "huge").mkdir()
    Image.new("1", (2048, 2048)).save(folder / "0.png")
    for index in range(1, 19_000):
        (folder / f"{index}.png").hardlink_to(folder / "0.png")
    graph = Graph()
    with pytest.raises(NodeError, match="19,000 would take 956 GB"):
        comfy.run(graph, images=graph.add("CCELoadImages", folder="huge", size=2048)[0])
