from pathlib import Path

import pytest
import torch
from comfy_host import Graph, NodeError, to_pictures
from published import LAYOUTS, Edit, expected_weights, part

from cce_engine import export, generate, lab
from cce_engine.weights.checkpoint import open_checkpoint

pytestmark = pytest.mark.comfy


@pytest.fixture(scope="module")
def edit(comfy, checkpoint):
    return Edit(checkpoint, comfy.base / "models" / "erasures")


def host_weights(graph, model, clip):
    return graph.add("ProbeWeights", model=model, clip=clip)[0]


def assert_weights(edit, found, expected, tolerance=0.0):
    for name, tensor in edit.ldm({key: value for key, value in expected.items() if not key.startswith("vae.")}).items():
        assert (found[name] - tensor).abs().max() <= tolerance, name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_published_layout_gives_the_same_weights_through_both_nodes(comfy, edit, layout):
    name, graph = LAYOUTS[layout](edit).name, Graph()
    model, clip, _ = graph.lab()
    patched = graph.add("CCEApplyErasure", model=model, clip=clip, erasure=name)
    wires = {"loaded": graph.lab(name)[:2], "patched": patched[:2], "untouched": (model, clip)}
    result = comfy.run(graph, **{key: host_weights(graph, *pair) for key, pair in wires.items()})
    assert_weights(edit, result["loaded"], expected_weights(edit, layout))
    assert_weights(edit, result["patched"], expected_weights(edit, layout))
    assert_weights(edit, result["untouched"], edit.base)
    assert all(" changed (" in result["shown"][node] for node in ("2", "3"))


def test_an_erasure_adds_to_a_lora_and_scales_by_its_strength(comfy, edit):
    edit.safetensors("../loras/earlier.safetensors", edit.lora)
    name, graph = edit.safetensors("added.safetensors", part(edit.edited, "unet")).name, Graph()
    model, clip, _ = graph.lab()
    model = graph.add("LoraLoaderModelOnly", model=model, lora_name="earlier.safetensors", strength_model=1.0)[0]
    patched = graph.add("CCEApplyErasure", model=model, clip=clip, erasure=name, strength=0.5)
    found = comfy.run(graph, weights=host_weights(graph, *patched[:2]))["weights"]
    assert_weights(edit, found, {key: edit.base[key].lerp(value, 1.5) for key, value in edit.whole.items()}, 1e-6)


def test_an_erasure_that_would_do_nothing_or_act_twice_is_refused(comfy):
    for loaded, repeats, message in ((lab.DEMO_ERASURE, 1, "changes no tensor"), ("none", 2, "already applied")):
        graph = Graph()
        model, clip, _ = graph.lab(loaded)
        for _ in range(repeats):
            model, clip, summary = graph.add("CCEApplyErasure", model=model, clip=clip, erasure=lab.DEMO_ERASURE)[:3]
        with pytest.raises(NodeError, match=message):
            comfy.run(graph, summary=summary)


def test_the_native_vae_decodes_as_the_engines_does(comfy, base):
    latents, graph = torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(0)), Graph()
    samples = comfy.give(graph, {"samples": latents / base.vae.config.scaling_factor})
    images = comfy.run(graph, images=graph.add("VAEDecode", samples=samples, vae=graph.lab()[2])[0])["images"]
    assert (to_pictures(images).int() - base.decode(latents)).abs().max() <= 1


@pytest.mark.long
@pytest.mark.full_size
def test_a_full_size_erasure_is_the_same_exported_loaded_or_patched(comfy, full_size_file):
    from safetensors.torch import save_file

    checkpoints, erasure = (
        comfy.base / "models" / "checkpoints",
        comfy.base / "models" / "erasures" / "full.safetensors",
    )
    (checkpoints / "base.safetensors").symlink_to(full_size_file)
    save_file(
        {
            name[5:]: lazy.read() * 2
            for name, lazy in open_checkpoint(full_size_file).weights.items()
            if "attn2.to_v" in name
        },
        erasure,
    )
    merged = export(full_size_file, erasure, checkpoints / "merged.safetensors")

    def latents(load):
        graph = Graph()
        model, clip = load(graph)[:2]
        result = comfy.run(graph, latent=graph.sample(model, clip, "a church", steps=1))["latent"]["samples"]
        comfy.post("free", unload_models=True, free_memory=True)
        return result

    def patched(graph):
        model, clip = graph.add("CheckpointLoaderSimple", ckpt_name="base.safetensors")[:2]
        return graph.add("CCEApplyErasure", model=model, clip=clip, erasure=erasure.name)

    exported = latents(lambda graph: graph.add("CheckpointLoaderSimple", ckpt_name=merged.name))
    merged.unlink()
    loaded = latents(lambda graph: graph.add("CCELoadErasedCheckpoint", model="base.safetensors", erasure=erasure.name))
    assert torch.allclose(loaded, exported, atol=1e-2)
    assert torch.allclose(latents(patched), exported, atol=1e-2)
    assert not torch.allclose(
        latents(lambda graph: graph.add("CheckpointLoaderSimple", ckpt_name="base.safetensors")), exported, atol=0.5
    )


def test_the_eraser_node_outputs_the_model_that_its_file_gives(comfy, rate):
    graph = Graph()
    model, clip, vae = graph.lab()
    erased, file = graph.add(
        "CCEErase", model=model, clip=clip, vae=vae, method="uce", concept="two", kind="object", seed=0
    )[:2]
    made = comfy.run(
        graph,
        file=file,
        weights=host_weights(graph, erased, clip),
        images=graph.draw(erased, clip, vae, "a photo of a two", 16),
    )
    assert rate(to_pictures(made["images"]), "two") <= 0.15
    graph = Graph()
    loaded = comfy.run(graph, weights=host_weights(graph, *graph.lab(made["file"])[:2]))["weights"]
    assert all(torch.equal(tensor, made["weights"][name]) for name, tensor in loaded.items())
    graph = Graph()
    wires = dict(zip(("model", "clip", "vae"), graph.lab(), strict=True))
    again = graph.add("CCEErase", **wires, method="uce", concept="two", kind="object", seed=0, dtype="fp32")[1]
    assert comfy.run(graph, file=again)["file"] == made["file"]


def test_the_hardening_node_refuses_a_guard_and_outputs_the_model_that_its_file_gives(comfy):
    """The base never learned the zero, so both audits end early."""

    def harden(graph, model, clip, vae, **base):
        images = graph.add("CCELoadImages", folder=lab.ZEROS, size=32)[0]
        settings = {"concept": "zero", "kind": "object", "seed": 0, "rounds": 1, "budget": 0.001}
        return graph.add("CCEHarden", model=model, clip=clip, vae=vae, images=images, **settings, **base)

    graph = Graph()
    model, clip, vae = graph.lab()
    harden(graph, graph.add("CCENegativePrompt", model=model, clip=clip, concept="zero")[0], clip, vae)
    with pytest.raises(NodeError, match="guard np acts while sampling"):
        comfy.run(graph)
    graph = Graph()
    (base, base_clip, vae), (erased, clip, _) = graph.lab(), graph.lab(lab.DEMO_ERASURE)
    model, file, verdict, page = harden(graph, erased, clip, vae, base_model=base, base_clip=base_clip)
    made = comfy.run(graph, file=file, verdict=verdict, page=page, weights=host_weights(graph, model, clip))
    assert made["verdict"] == "inconclusive"
    assert "cannot tell whether hardening held" in Path(made["page"]).read_text()
    graph = Graph()
    loaded = comfy.run(graph, weights=host_weights(graph, *graph.lab(made["file"])[:2]))["weights"]
    assert all(torch.equal(tensor, made["weights"][name]) for name, tensor in loaded.items())


@pytest.mark.parametrize("strength", [0.5, -1.5])
def test_strength_in_export_and_generate_is_the_nodes(comfy, edit, tmp_path, strength):
    graph = Graph()
    model, clip, _ = graph.lab()
    patched = graph.add("CCEApplyErasure", model=model, clip=clip, erasure=lab.DEMO_ERASURE, strength=strength)
    found = comfy.run(graph, weights=host_weights(graph, *patched[:2]))["weights"]
    merged = export("lab", lab.DEMO_ERASURE, tmp_path / "merged.safetensors", strength=strength)
    assert_weights(edit, found, {name: lazy.read() for name, lazy in open_checkpoint(merged).weights.items()})

    def picture(model, **options):
        return generate(model, "a photo of a seven", 1, tmp_path, steps=4, overwrite=True, **options)[0].read_bytes()

    scaled, whole = (picture("lab", erased=lab.DEMO_ERASURE, strength=each) for each in (strength, 1))
    assert picture(merged) == scaled not in (whole, picture("lab"))
