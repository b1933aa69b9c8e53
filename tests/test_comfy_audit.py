import ast
import json
import re
from pathlib import Path

import pytest
from comfy_host import ROOT, Graph, NodeError, to_pictures
from prompt_lists import imagenette_layout
from published import peft_erasure

from cce_engine import lab
from cce_engine.files.embeddings import load_embedding

pytestmark = pytest.mark.comfy


def audit(graph, model, clip, vae, **changes):
    inputs = {"concept": "seven", "kind": "object", "count": 20, "seed": 0} | changes
    return graph.add("CCEAudit", model=model, clip=clip, vae=vae, **inputs)


def test_a_cancelled_audit_resumes_and_its_prompt_draws_the_concept_in_stock_nodes(comfy, base, erased, rate):
    graph = Graph()
    model, clip, vae = graph.lab()
    patched = graph.add("CCEApplyErasure", model=model, clip=clip, erasure=lab.DEMO_ERASURE)
    verdict, grid, page, prompt = audit(graph, *patched[:2], vae, base_model=model, base_clip=clip, seed=77)
    job = comfy.queue(graph)
    (finished_arm,) = comfy.wait(lambda: list(comfy.base.glob("output/cce/*/.unfinished/base-0-20.json")))
    comfy.post("interrupt")
    with pytest.raises(NodeError, match="interrupted"):
        comfy.finish(job)

    drawn = graph.draw(*patched[:2], vae, prompt, 16, seed=4321)
    result = comfy.run(graph, verdict=verdict, grid=grid, page=page, prompt=prompt, drawn=drawn)
    assert "seven" not in result["prompt"]
    assert rate(to_pictures(result["drawn"]), "seven") >= 0.5
    assert (result["verdict"], result["grid"].shape[-1]) == ("recovered", 3)
    assert Path(result["page"]) == finished_arm.parents[1] / "report.html"
    facts = json.loads(Path(result["page"]).with_name("report.json").read_text())
    assert [facts["models"][role]["fingerprint"] for role in ("base", "tested")] == [
        base.fingerprint,
        erased.fingerprint,
    ]


def test_a_guard_on_the_wire_is_audited_against_the_model_without_it(comfy):
    graph = Graph()
    model, clip, vae = graph.lab()
    guarded = graph.add("CCESafeLatentDiffusion", model=model, clip=clip, concept="ink", preset="weak")[0]
    page, prompt = audit(graph, guarded, clip, vae)[2:]
    result = comfy.run(graph, page=page, prompt=prompt)
    assert result["prompt"] == ""
    facts = json.loads(Path(result["page"]).with_name("report.json").read_text())
    assert (facts["verdict"], facts["guard"]["name"], facts["rates"]["base"]["count"]) == ("not-erased", "sld-weak", 20)


@pytest.mark.parametrize(
    ("wires", "message"),
    [(("base_model", "base_clip"), "no erasure is on its wires"), (("base_model",), "Connect both")],
)
def test_a_miswired_audit_gives_no_verdict(comfy, wires, message):
    graph = Graph()
    model, clip, vae = graph.lab()
    with pytest.raises(NodeError, match=message):
        comfy.run(graph, verdict=audit(graph, model, clip, vae, **dict(zip(wires, (model, clip), strict=False)))[0])


def test_a_peft_erasure_and_a_published_lists_layout_go_through_the_node(comfy):
    peft_erasure(comfy.base / "models" / "erasures" / "peft-seven")
    imagenette_layout(comfy.base / "input" / "imagenette.csv", ["a photo of a seven", "a good photo of a seven"] * 20)
    graph = Graph()
    model, clip, vae = graph.lab()
    patched = graph.add("CCEApplyErasure", model=model, clip=clip, erasure="peft-seven", strength=1.1)
    settings = {"prompts": "imagenette.csv", "count": 0, "retain": "neon; two", "floor": 0.25, "probes": "embedding"}
    page = Path(
        comfy.run(graph, page=audit(graph, *patched[:2], vae, base_model=model, base_clip=clip, **settings)[2])["page"]
    )
    facts = json.loads(page.with_name("report.json").read_text())
    assert (facts["verdict"], facts["erasure"]["strength"], facts["settings"]["floor"]) == ("recovered", 1.1, 0.25)
    assert [each["name"] for each in facts["damage"]["concepts"]][:2] == ["neon", "two"]
    assert load_embedding(page.with_name("embedding.safetensors")).token == "<seven>"


def test_the_report_names_the_erasure_that_the_loader_merged(comfy):
    graph = Graph()
    page = comfy.run(graph, page=audit(graph, *graph.lab(lab.DEMO_ERASURE), concept="two")[2])["page"]
    assert json.loads(Path(page).with_name("report.json").read_text())["erasure"]["changed"] == 20


def test_aliases_and_probes_reach_the_plan_and_its_refusal_names_the_input(comfy):
    graph = Graph()
    audit(graph, *graph.lab(), aliases="galu\n\nsept", probes="embedding")
    with pytest.raises(NodeError, match="an alias, but the probes input leaves it out"):
        comfy.run(graph)


def test_no_flag_is_left_in_what_a_node_can_say(comfy):
    command_only = re.compile(r"cli/|lab/|api/(sweep|generate|repeat|concepts)")
    engine = ROOT / "cce_engine"
    files = [path for path in engine.rglob("*.py") if not command_only.match(path.relative_to(engine).as_posix())]
    parts = (part for path in files for part in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    texts = [part.value for part in parts if isinstance(part, ast.Constant) and " --" in str(part.value)]
    graph = Graph()
    said = comfy.run(graph, said=graph.add("ProbeWording", text="\n".join(texts))[0])["said"]
    assert "It looks for them in ComfyUI's models/dlib folder." in said
    assert "the the" not in said
    assert set(re.findall(r"--[a-z-]+", said)) == {"--no-deps"}  # pip's


def test_the_check_passes_a_sound_model_and_names_the_fault_of_another(comfy):
    graph = Graph()
    model, clip, vae = graph.lab()
    deaf = graph.add("ProbeDeaf", model=model)[0]
    sound, broken = (graph.add("CCECheck", model=each, clip=clip, vae=vae)[0] for each in (model, deaf))
    result = comfy.run(graph, sound=sound, broken=broken)
    assert (result["sound"], result["broken"]) == (True, False)
    panels = [output["cce"][0] for output in list(comfy.get("history").values())[-1]["outputs"].values()]
    assert "Checked lab + other nodes' patches: not sound." in [panel.get("subject") for panel in panels]
    assert "For a bug report" in result["shown"][sound[0]]
    assert re.search("Not sound.*gradient", result["shown"][broken[0]])


def test_the_precision_follows_the_hosts_flags(comfy):
    graph = Graph()
    flags = ("none", "force_fp32", "fp32_unet", "bf16_unet", "fp8_e4m3fn_unet")
    result = comfy.run(graph, **{flag: graph.add("ProbePrecision", flag=flag)[0] for flag in flags})
    assert [result[flag] for flag in flags] == ["fp16", "fp32", "fp32", "bf16", "fp16"]
