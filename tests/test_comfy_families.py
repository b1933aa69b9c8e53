"""SD 2.x and SDXL on a real ComfyUI's wires."""

import pytest
import torch
from backbones import predict
from comfy_host import Graph, NodeError, to_images
from safetensors.torch import save_file

from cce_engine import export, make_guard
from cce_engine.backbones.loader import Loader
from cce_engine.files.embeddings import Embedding, load_embedding
from cce_engine.sampling.pipeline import Pipeline, Sampler
from cce_engine.weights.checkpoint import open_checkpoint
from cce_engine.weights.erasures import read_erasure
from cce_engine.weights.fingerprint import fingerprint_of

pytestmark = pytest.mark.comfy
NOISY, TEXT = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(0)), "a photo of a seven"


def loaded(comfy, shaped):
    link = comfy.base / "models" / "diffusers" / shaped.name
    if not link.exists():
        link.symlink_to(shaped)
    graph = Graph()
    return graph, *graph.add("CCELoadErasedCheckpoint", model=f"diffusers/{shaped.name}", erasure="none")[:3]


def test_the_engine_computes_what_the_host_does(comfy, shaped):
    graph, model, clip, vae = loaded(comfy, shaped)
    other = "eps" if shaped.name == "sd2" else "v_prediction"
    skip = graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-3 if shaped.name == "sd2" else -1)[0]
    wires = {
        "plain": (model, clip),
        "usual skip": (model, graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)[0]),
        "other skip": (model, skip),
        "other type": (graph.add("ModelSamplingDiscrete", model=model, sampling=other, zsnr=False)[0], clip),
    }
    common = {"vae": vae, "noisy": comfy.give(graph, NOISY), "text": TEXT}
    result = comfy.run(
        graph,
        **{name: graph.add("ProbeBothPredictions", model=m, clip=c, **common)[0] for name, (m, c) in wires.items()},
    )
    engine = Loader("cpu").load(open_checkpoint(shaped))
    from_folder = predict(engine, NOISY, 600, TEXT)
    assert result["plain"]["fingerprint"] == engine.fingerprint
    for name in wires:
        assert torch.allclose(result[name]["host"], result[name]["engine"], atol=2e-5), name
        assert torch.allclose(result[name]["host"], from_folder, atol=2e-5) == (not name.startswith("other")), name


def test_a_learned_embedding_works_in_the_stock_encoder(comfy, shaped, sevens):
    graph, model, clip, vae = loaded(comfy, shaped)
    guarded = graph.add("CCENegativePrompt", model=model, clip=clip, concept="seven")[0]
    word, _, prompt = graph.invert(
        guarded, clip, vae, comfy.give(graph, to_images(sevens.pictures[:4])), steps=3, vectors=2
    )[:3]
    stock = graph.add("ProbeUnchecked", clip=clip)[0]
    both = graph.add(
        "ProbeBothPredictions", model=model, clip=stock, vae=vae, noisy=comfy.give(graph, NOISY), text=prompt
    )[0]
    result = comfy.run(graph, word=word, states=graph.encode(stock, prompt), both=both)
    embedding = load_embedding(comfy.base / "models" / "embeddings" / f"{result['word'].split(':')[1]}.safetensors")
    engine = Loader("cpu").load(open_checkpoint(shaped))
    text = f"a photo of a {embedding.token}"
    ours, ((host_states, extras),) = engine.condition([text], embedding), result["states"]
    assert torch.allclose(host_states, ours.states, atol=1e-4)
    assert ours.pooled is None or torch.allclose(extras["pooled_output"], ours.pooled, atol=1e-4)
    assert torch.allclose(result["both"]["host"], predict(engine, NOISY, 600, text, embedding), atol=2e-5)


@pytest.mark.parametrize("name", ["np", "sld-max"])
def test_a_guard_acts_as_in_the_engine(comfy, shaped, name):

    graph, model, clip, _ = loaded(comfy, shaped)
    guard = {"node": "CCEGuidedSampler", "concept": "ink", "guard": name}
    one_step = comfy.run(graph, latent=graph.sample(model, clip, TEXT, steps=1, **guard))["latent"]["samples"]
    engine = Loader("cpu").load(open_checkpoint(shaped))
    guarded = Pipeline(engine, Sampler(1), make_guard(name, "ink"))
    noise, last = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(1)), engine.process.times([999])
    signal, spread = engine.process.scales(last)
    positive, negative, *extra = engine.predict_each(noise, last, engine.condition([TEXT]), *guarded.guiding)
    predicted = guarded.defence.guidance(7.5, 1)(0, negative, positive, extra)
    assert torch.allclose(one_step * engine.vae.config.scaling_factor, (noise - spread * predicted) / signal, atol=2e-3)


def test_erasures_of_every_network_reach_the_wires(comfy, shaped):
    base, path = open_checkpoint(shaped), comfy.base / "models" / "erasures" / f"{shaped.name}.safetensors"
    signs = ("attn2.to_k", "layers.0.self_attn.k_proj.weight", "text_projection")
    save_file({key: lazy.read() * 1.5 for key, lazy in base.weights.items() if any(s in key for s in signs)}, path)
    export(shaped, path, comfy.base / "models" / "checkpoints" / path.name)
    graph, model, clip, vae = loaded(comfy, shaped)
    ways = {
        "patched": graph.add("CCEApplyErasure", model=model, clip=clip, erasure=path.name),
        "by checkpoint": graph.add("CCEApplyErasure", model=model, clip=clip, erasure=f"checkpoints/{path.name}"),
        "exported": graph.add("CCELoadErasedCheckpoint", model=path.name, erasure="none"),
    }
    common = {"vae": vae, "noisy": comfy.give(graph, NOISY), "text": TEXT}
    result = comfy.run(
        graph,
        **{name: graph.add("ProbeBothPredictions", model=w[0], clip=w[1], **common)[0] for name, w in ways.items()},
    )
    for name in ways:
        assert result[name]["fingerprint"] == fingerprint_of(read_erasure(path, base).applied_to(base)), name
        assert torch.allclose(result[name]["host"], result[name]["engine"], atol=2e-5), name


@pytest.mark.parametrize("shaped", ["sdxl"], indirect=True)
def test_wires_and_embeddings_of_different_families_are_refused(comfy, shaped, sevens):
    graph, model, _, vae = loaded(comfy, shaped)
    graph.invert(model, graph.lab()[1], vae, comfy.give(graph, to_images(sevens.pictures[:1])))
    with pytest.raises(NodeError, match=r"MODEL is SDXL, but CLIP.*do not belong together"):
        comfy.run(graph)
    Embedding("<one>", torch.ones(1, 32)).save(comfy.base / "models" / "embeddings" / "first-encoder.safetensors")
    graph, _, clip, _ = loaded(comfy, shaped)
    with pytest.raises(NodeError, match="32 wide, but this model's words are 64 wide"):
        comfy.run(graph, states=graph.encode(clip, "embedding:first-encoder"))
