"""FLUX.1 on the wires of a real ComfyUI."""

import json

import pytest
import torch
from comfy_host import Graph, NodeError, to_pictures
from safetensors.torch import load_file, save_file
from small_flux import difference, erase_anything, two_vectors, write_flux

from cce_engine import lab
from cce_engine.api.sources import open_model
from cce_engine.weights.fingerprint import fingerprint_of

pytestmark = pytest.mark.comfy
WEIGHTS = "diffusion_pytorch_model.safetensors"
PROMPT = "A photo of a {} by Day"


@pytest.fixture(scope="module")
def folder(comfy):
    folder = write_flux(comfy.base / "models" / "diffusers" / "flux", has_real_vae=True)
    (comfy.base / "models" / "diffusion_models" / "flux.safetensors").symlink_to(folder / "transformer" / WEIGHTS)
    (comfy.base / "models" / "vae" / "ae.safetensors").symlink_to(folder / "vae" / WEIGHTS)
    return folder


def wires(graph, folder, name="flux", dtype="default"):
    return (
        graph.add("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype=dtype)[0],
        graph.add("ProbeFluxText", folder=str(folder), length=256)[0],
        graph.add("VAELoader", vae_name="ae.safetensors")[0],
    )


def assert_same(comfy, graph, model, clip, vae, embedding=""):
    """The conditioning, the latent after two steps and its picture. Returns what the engine made."""
    prompt = PROMPT.format(f"embedding:{embedding.stem}" if embedding else "church")
    text = PROMPT.format("<word>" if embedding else "church")
    latent = graph.sample(model, clip, prompt, steps=2, cfg=1, scheduler="simple")
    found = comfy.run(
        graph,
        engine=graph.add("ProbeEngineFlux", model=model, clip=clip, vae=vae, text=text, embedding=str(embedding))[0],
        conditioning=graph.encode(clip, prompt),
        latent=latent,
        images=graph.add("VAEDecode", samples=latent, vae=vae)[0],
    )
    engine, ((states, extras),) = found["engine"], found["conditioning"]
    assert difference(engine["states"], states) < 1e-4
    assert difference(engine["pooled"], extras["pooled_output"]) < 1e-4
    assert difference(engine["latent"], (found["latent"]["samples"] - 0.1159) * 0.3611) < 1e-3
    assert (engine["picture"].int() - to_pictures(found["images"])).abs().max() <= 1
    return engine


def test_the_engine_matches_the_host_with_and_without_an_embedding(comfy, folder):
    graph, model = Graph(), open_model(folder)
    engine = assert_same(comfy, graph, *wires(graph, folder))
    assert engine["fingerprint"] == fingerprint_of(model)
    assert engine["copied"] == 1  # the last layer's halves lie in the other order
    two_vectors(model.architecture.text_widths).save(path := comfy.base / "models/embeddings/flux-word.safetensors")
    graph = Graph()
    assert_same(comfy, graph, *wires(graph, folder), path)


def test_fp8_weights_stay_the_hosts_own(comfy, folder):
    graph = Graph()
    engine = assert_same(comfy, graph, *wires(graph, folder, dtype="fp8_e4m3fn"))
    assert (engine["copied"], engine["bytes"]) == (1, 1)


def test_scaled_fp8_weights_stay_the_hosts_own(comfy, folder):
    graph = Graph()
    model, clip, _ = wires(graph, folder)
    found = comfy.run(graph, weights=graph.add("ProbeWeights", model=model, clip=clip)[0])["weights"]
    prefix = "model.diffusion_model."
    tensors = {key.removeprefix(prefix): each for key, each in found.items() if key.startswith(prefix)}
    layers = [key.removesuffix(".weight") for key, each in tensors.items() if "_blocks." in key and each.ndim == 2]
    for layer in layers:
        tensors[f"{layer}.weight_scale"] = scale = tensors[f"{layer}.weight"].abs().max() / 448
        tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn)
    formats = {layer: {"format": "float8_e4m3fn", "full_precision_matrix_mult": True} for layer in layers}
    header = {"_quantization_metadata": json.dumps({"layers": formats})}
    save_file(tensors, comfy.base / "models/diffusion_models/scaled.safetensors", header)
    graph = Graph()
    engine = assert_same(comfy, graph, *wires(graph, folder, "scaled"))
    assert (engine["copied"], engine["bytes"]) == (1, 1)


def test_an_erasure_is_applied_as_the_stock_lora_loader_applies_it(comfy, folder):
    save_file(erase_anything(128, 1), comfy.base / "models/loras/anything.safetensors")
    graph = Graph()
    model, clip, vae = wires(graph, folder)
    model = graph.add("ModelSamplingFlux", model=model, max_shift=1.15, base_shift=0.5, width=512, height=512)[0]
    ours = graph.add("CCEApplyErasure", model=model, clip=clip, erasure="loras/anything.safetensors")[0]
    stock = graph.add("LoraLoaderModelOnly", model=model, lora_name="anything.safetensors", strength_model=1)[0]
    models = {"ours": ours, "stock": stock, "base": model}
    latents = {name: graph.sample(each, clip, "a church", steps=1, cfg=1) for name, each in models.items()}
    drawn = comfy.run(graph, **latents)
    assert difference(drawn["ours"]["samples"], drawn["stock"]["samples"]) < 1e-5
    assert difference(drawn["ours"]["samples"], drawn["base"]["samples"]) > 1e-3
    assert assert_same(comfy, graph, ours, clip, vae)["copied"] > 1


def test_the_trainer_saves_what_a_stock_encoder_reads(comfy, folder):
    graph = Graph()
    model, clip, vae = wires(graph, folder, dtype="fp8_e4m3fn")
    images = graph.add("EmptyImage", width=32, height=32, batch_size=1, color=255)[0]
    erased = graph.add(
        "CCEErase",
        model=model,
        clip=clip,
        vae=vae,
        method="uce",
        concept="church",
        kind="object",
        seed=0,
        resolution=32,
    )[0]
    _, knowing, prompt, _ = graph.invert(
        erased, clip, vae, images, name="flux-seven", steps=2, batch_size=1, resolution=32
    )
    found = comfy.run(graph, learned=graph.encode(knowing, prompt), plain=graph.encode(clip, "a photo of a"))
    assert set(load_file(comfy.base / "models/embeddings/flux-seven.safetensors")) == {"clip_l", "t5xxl"}
    assert difference(found["learned"][0][0], found["plain"][0][0]) > 0.01


def test_what_cannot_run_on_flux_is_refused_by_name(comfy, folder):
    def refused(message, node, sockets=("model", "clip", "vae"), **inputs):
        graph = Graph()
        given = dict(zip(sockets, wires(graph, folder), strict=False))
        with pytest.raises(NodeError, match=message):
            comfy.run(graph, result=graph.add(node, **given, **inputs)[0])

    refused("classifier-free guidance", "CCENegativePrompt", ("model", "clip"), concept="church")
    refused("not with FLUX.1", "CCECheck")
    refused("sa is written for a UNet", "CCEErase", method="sa", concept="church", kind="object", seed=0)
    refused("ComfyUI's own loaders", "CCELoadErasedCheckpoint", (), model="diffusers/flux", erasure="none")
    refused("match nothing", "CCEApplyErasure", ("model", "clip"), erasure=lab.DEMO_ERASURE)
