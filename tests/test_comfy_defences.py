"""SPM, Receler and SAFREE on a MODEL wire in a real ComfyUI."""

import json
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transcriptions as authors
from comfy_host import Graph, NodeError, to_images

from cce_engine import make_guard
from cce_engine.backbones.process import DDIM
from cce_engine.files.embeddings import Embedding, load_embedding
from cce_engine.sampling.pipeline import Pipeline, Sampler
from cce_engine.weights.erasures import read_erasure

pytestmark = pytest.mark.comfy
FOUR, STEPS = "a photo of a four", 10


@pytest.fixture(scope="module")
def cases(comfy, base, pipeline):
    """Each method's name in the erasure menu, and its transcription's latents."""
    folder, noise, found = comfy.base / "models" / "erasures", base.starting_noise([3]), {}
    for method in ("spm", "receler", "safree"):
        file, latents = authors.transcribed(method, pipeline(), folder, FOUR, noise, STEPS)
        found[method] = file and file.name, latents
    return found


def defended(graph, cases, method, model, clip):
    if method == "safree":
        return graph.add("CCESafree", model=model, clip=clip, concept=authors.PHRASES, preset="safree")[:2]
    return graph.add("CCEApplyErasure", model=model, clip=clip, erasure=cases[method][0])[:2]


def host_latents(comfy, base, graph, wires, prompt=FOUR):
    """For each MODEL and CLIP. Euler on DDIM's noise levels is DDIM, with latents scaled by sqrt(1 + sigma^2)."""
    alphas = base.checkpoint.schedule.alphas[base.process.timesteps(base.process.solver(DDIM, STEPS).times)]
    scale, start = base.vae.config.scaling_factor, base.starting_noise([3, 4]) / alphas[0].sqrt()
    shared = {
        "sampler": graph.add("KSamplerSelect", sampler_name="euler")[0],
        "sigmas": comfy.give(graph, ((1 - alphas) / alphas).sqrt()),
        "latent_image": comfy.give(graph, {"samples": start / scale}),
    }
    wanted = {}
    for name, (model, clip) in wires.items():
        prompts = {"positive": graph.encode(clip, prompt), "negative": graph.encode(clip, "")}
        wanted[name] = graph.add(
            "SamplerCustom", model=model, add_noise=False, noise_seed=0, cfg=7.5, **prompts, **shared
        )[0]
    result = comfy.run(graph, **wanted)
    return {name: result[name]["samples"][:1] * scale * alphas[-1].sqrt() for name in wires}


def test_each_equals_its_transcription_and_leaves_other_wires_alone(comfy, base, cases):
    graph = Graph()
    plain = graph.lab()[:2]
    wires = {method: defended(graph, cases, method, *plain) for method in cases}
    model, clip, _ = graph.lab(cases["spm"][0])
    wires |= {"loaded": (model, graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-1)[0]), "plain": plain}
    expected = {method: latents for method, (_, latents) in cases.items()}
    expected |= {"loaded": expected["spm"], "plain": next(Pipeline(base, Sampler(STEPS)).sample(FOUR, [3]))}
    for name, latents in host_latents(comfy, base, graph, wires).items():
        assert torch.allclose(latents, expected[name], atol=5e-3, rtol=1e-3), name


def test_spm_under_safree_reads_an_embedding_as_the_engine_does(comfy, base, cases):
    graph, name = Graph(), uuid.uuid4().hex
    embedding = Embedding("<x>", base.text.words(base.text.plain_ids("seven ink")))
    embedding.save(comfy.base / "models" / "embeddings" / f"{name}.safetensors")
    wires = defended(graph, cases, "safree", *defended(graph, cases, "spm", *graph.lab()[:2]))
    theirs = host_latents(comfy, base, graph, {"both": wires}, f"a photo of a embedding:{name}")["both"]
    erasure = read_erasure(comfy.base / "models" / "erasures" / cases["spm"][0], base.checkpoint)
    backbone = replace(base, checkpoint=erasure.applied_to(base.checkpoint))
    tested = Pipeline(backbone, Sampler(STEPS), make_guard("safree", authors.PHRASES))
    assert torch.allclose(theirs, next(tested.sample("a photo of a <x>", [3], embedding)), atol=5e-3, rtol=1e-3)


def test_safree_finds_its_prompt_in_the_batch_beside_a_long_negative_one(comfy, cases):
    graph = Graph()
    model, clip = defended(graph, cases, "safree", *graph.lab()[:2])
    options = {"steps": 2, "sampler_name": "heun"}
    short = graph.encode(clip, "ink")
    twice = graph.add("ConditioningConcat", conditioning_to=short, conditioning_from=short)[0]  # which attends alike
    first, second = (graph.sample(model, clip, FOUR, 2, negative="ink", **options) for _ in range(2))
    graph.nodes[second[0]]["inputs"]["negative"] = twice
    result = comfy.run(graph, first=first, second=second)
    assert torch.allclose(result["first"]["samples"], result["second"]["samples"], atol=1e-2, rtol=1e-3)


def test_what_would_not_act_as_published_is_an_error(comfy, cases):
    misuses = {
        "SPM needs the prompt's tokens": lambda g, wires, plain: g.sample(wires[0], plain[1], FOUR),
        "up to 75 tokens": lambda g, wires, plain: g.sample(*wires, "four " * 80),
        "takes one of SPM and Receler": lambda g, wires, plain: g.sample(*defended(g, cases, "receler", *wires), FOUR),
        "cannot erase from it": lambda g, wires, plain: g.add(
            "CCEErase", model=wires[0], clip=wires[1], vae=plain[2], method="uce", concept="two", kind="object", seed=0
        )[1],
    }
    for message, misuse in misuses.items():
        graph = Graph()
        plain = graph.lab()
        with pytest.raises(NodeError, match=message):
            comfy.run(graph, value=misuse(graph, defended(graph, cases, "spm", *plain[:2]), plain))


def test_the_trainer_and_the_audit_read_them_from_the_wire(comfy, cases, sevens):
    graph, names = Graph(), {method: uuid.uuid4().hex for method in ("plain", *cases)}
    *plain, vae = graph.lab()
    images = comfy.give(graph, to_images(sevens.pictures[:4]))
    for method, name in names.items():
        wires = defended(graph, cases, method, *plain) if method in cases else plain
        graph.invert(*wires, vae, images, steps=2, name=name, objective="plain", batch_size=8)
    model, clip = graph.add("CCEApplyErasure", model=plain[0], clip=plain[1], erasure=cases["spm"][0], strength=0.1)[:2]
    wires = {"model": model, "clip": clip, "vae": vae, "base_model": plain[0], "base_clip": plain[1]}
    page = comfy.run(graph, page=graph.add("CCEAudit", concept="seven", kind="object", count=0, seed=0, **wires)[2])
    files = (comfy.base / "models" / "embeddings" / f"{name}.safetensors" for name in names.values())
    assert len({load_embedding(file).record["result"]["loss"] for file in files}) == 4
    facts = json.loads(Path(page["page"]).with_name("report.json").read_text())
    assert facts["verdict"] == "not-erased"
    assert "(SPM, safetensors) at strength 0.1" in facts["erasure"]["summary"]
