import json
import uuid

import pytest
import torch
from backbones import predict
from comfy_host import Graph, Host, NodeError, to_images, to_pictures
from published import Edit

from cce_engine import lab
from cce_engine.backbones.loader import Loader
from cce_engine.files.embeddings import Embedding, load_embedding
from cce_engine.files.pictures import to_pil
from cce_engine.weights.checkpoint import open_checkpoint

pytestmark = pytest.mark.comfy
NOISY = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(0))


def saved(comfy, word):
    return load_embedding(comfy.base / "models" / "embeddings" / f"{word.removeprefix('embedding:')}.safetensors")


def training(comfy, sevens, change=lambda graph, model: model, **settings):
    graph = Graph()
    model, clip, vae = graph.lab()
    images = comfy.give(graph, to_images(sevens.pictures[:4]))
    return graph, *graph.invert(change(graph, model), clip, vae, images, **{"steps": 3} | settings)[:3]


def test_one_graph_brings_the_erased_digit_back(comfy, sevens, erased, rate, pipeline):
    (comfy.base / "input" / "sevens").mkdir()
    for index, picture in enumerate(sevens.pictures):
        to_pil(picture).save(comfy.base / "input" / "sevens" / f"{index}.PNG")
    graph = Graph()
    model, clip, vae = graph.lab(lab.DEMO_ERASURE)
    images, captions = graph.add("CCELoadImages", folder="sevens", size=512)[:2]
    word, new_clip, prompt = graph.invert(model, clip, vae, images, captions=captions, name="my seven")[:3]
    result = comfy.run(
        graph,
        word=word,
        by_name=graph.draw(model, clip, vae, "a photo of a seven", 32),
        by_clip=graph.draw(model, new_clip, vae, "a photo of a embedding:my-seven", 32),
        by_text=graph.draw(model, clip, vae, prompt, 32),
        states=graph.encode(clip, prompt),
    )
    assert rate(to_pictures(result["by_name"]), "seven") <= 0.15
    assert rate(to_pictures(result["by_clip"]), "seven") >= 0.85
    assert torch.equal(result["by_clip"], result["by_text"])
    assert "in cross-attention" in result["shown"]["1"]

    embedding, stock = saved(comfy, result["word"]), pipeline()
    assert (result["word"], embedding.record["model_fingerprint"]) == ("embedding:my-seven", erased.fingerprint)
    stock.load_textual_inversion(str(comfy.base / "models" / "embeddings" / "my-seven.safetensors"))
    text = "a photo of a <my-seven>"
    for states in (erased.condition([text], embedding).states, stock.encode_prompt(text, "cpu", 1, False)[0]):
        assert torch.allclose(result["states"][0][0], states, atol=1e-4)


def test_an_embedding_works_beside_any_punctuation_and_is_never_dropped(comfy, sevens, base):
    graph, word, clip, _ = training(comfy, sevens, name="dots", vectors=4)
    prompts = ["a embedding:dots.", "embedding:dots,a", "a,embedding:dots", "embedding:dots's", "a <dots>!"]
    result = comfy.run(graph, word=word, **{prompt: graph.encode(clip, prompt) for prompt in prompts})
    for prompt in prompts:
        ours = base.condition([prompt.replace("embedding:dots", "<dots>")], saved(comfy, result["word"]))
        assert torch.allclose(result[prompt][0][0], ours.states, atol=1e-4), prompt

    Embedding("<wide>", torch.ones(1, 768)).save(comfy.base / "models" / "embeddings" / "wide.safetensors")
    for prompt, message in {
        "a embedding:absent": "no readable embedding",
        "embedding:wide": "768 wide.*64 wide",
    }.items():
        graph, _, clip, _ = training(comfy, sevens)
        with pytest.raises(NodeError, match=message):
            comfy.run(graph, states=graph.encode(clip, prompt))
    with pytest.raises(NodeError, match="does not use the embedding"):
        comfy.run(training(comfy, sevens, prompt="a photo")[0])


def test_a_taken_name_keeps_the_earlier_file_and_the_wire_uses_the_new_one(comfy, sevens, base):
    results = []
    for seed in (1, 2):
        graph, word, clip, _ = training(comfy, sevens, name="../twice, over", seed=seed)
        results.append(comfy.run(graph, word=word, states=graph.encode(clip, "embedding:twice-over")))
    assert [result["word"] for result in results] == ["embedding:twice-over", "embedding:twice-over_2"]
    for seed, result in enumerate(results, 1):
        embedding = saved(comfy, result["word"])
        assert embedding.record["settings"]["seed"] == seed
        assert torch.allclose(result["states"][0][0], base.condition([embedding.token], embedding).states, atol=1e-4)


def test_the_name_that_was_typed_means_this_runs_file_however_it_had_to_be_saved(comfy, sevens, base):
    Embedding("<old>", torch.ones(1, 64)).save(comfy.base / "models" / "embeddings" / "seven_v1-5.safetensors")
    graph, word, clip, _ = training(comfy, sevens, name="Seven_v1.5")
    prompts = ["embedding:Seven_v1.5", "embedding:seven_v1.5", "embedding:seven_v1-5", "<seven_v1.5>"]
    result = comfy.run(graph, word=word, **{prompt: graph.encode(clip, prompt) for prompt in prompts})
    embedding = saved(comfy, result["word"])
    for prompt in prompts:
        assert torch.allclose(result[prompt][0][0], base.condition([embedding.token], embedding).states, atol=1e-4)
    assert "use embedding:Seven_v1-5_2 in other workflows" in result["shown"][word[0]]


def test_a_deleted_embedding_is_trained_again_and_an_equal_one_is_not_saved_twice(comfy, sevens):
    graph, word, _, _ = training(comfy, sevens, name="deleted")
    path = comfy.base / "models" / "embeddings" / "deleted.safetensors"
    comfy.run(graph)
    path.unlink()
    comfy.run(graph)
    assert path.exists()
    comfy.finish(job := comfy.queue(graph))
    assert word[0] in dict(comfy.get(f"history/{job}")[job]["status"]["messages"])["execution_cached"]["nodes"]
    graph, word, _, _ = training(comfy, sevens, name="deleted")
    assert comfy.run(graph, word=word)["word"] == "embedding:deleted"


def test_a_folder_that_cannot_be_written_is_found_before_the_training(comfy, sevens):
    folder = comfy.base / "models" / "embeddings"
    aside = folder.rename(folder.with_name("aside"))
    folder.touch()  # permissions would not stop root
    try:
        with pytest.raises(NodeError, match="Cannot write"):  # this model's training would fail in its first update
            comfy.run(training(comfy, sevens, lambda graph, model: graph.add("ProbeDeaf", model=model)[0])[0])
    finally:
        folder.unlink()
        aside.rename(folder)


def test_loras_clip_skip_and_prediction_type_are_carried_over(comfy, checkpoint, base):
    edit = Edit(checkpoint, comfy.base / "models" / "loras")
    layer = "lora_te_text_model_encoder_layers_0_mlp_fc2"
    text_lora = {f"{layer}.lora_down.weight": torch.eye(2, 128), f"{layer}.lora_up.weight": 0.1 * torch.eye(64, 2)}
    edit.safetensors("both.safetensors", edit.lora | text_lora)
    graph = Graph()
    model, clip, vae = graph.lab()
    lora = graph.add(
        "LoraLoader", model=model, clip=clip, lora_name="both.safetensors", strength_model=0.7, strength_clip=1.0
    )
    wires = {
        "plain": (model, clip),
        "lora on model": (lora[0], clip),
        "lora on clip": (model, lora[1]),
        "clip skip": (model, graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)[0]),
        "v": (graph.add("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=True)[0], clip),
    }
    common = {"vae": vae, "noisy": comfy.give(graph, NOISY), "text": "a photo of a seven"}
    result = comfy.run(
        graph,
        **{name: graph.add("ProbeBothPredictions", model=m, clip=c, **common)[0] for name, (m, c) in wires.items()},
    )
    from_folder = predict(base, NOISY, 600, common["text"])
    for name in wires:
        assert torch.allclose(result[name]["host"], result[name]["engine"], atol=2e-5), name
        assert torch.allclose(result[name]["host"], from_folder, atol=2e-5) == (name == "plain"), name


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("FreeU", {"b1": 1.1, "b2": 1.2, "s1": 0.9, "s2": 0.2}, "not weights .output_block_patch"),
        ("RescaleCFG", {"multiplier": 0.7}, "not weights .sampler_cfg_function"),
        ("ModelSamplingDiscrete", {"sampling": "lcm", "zsnr": False}, "sampling is set to .*LCM"),
        ("ProbeDeaf", {}, "gradient was exactly zero"),
    ],
)
def test_a_model_that_cannot_be_trained_on_fails_in_the_ui_and_saves_nothing(comfy, sevens, node, inputs, message):
    before = comfy.embeddings()
    with pytest.raises(NodeError, match=message):
        comfy.run(training(comfy, sevens, lambda graph, model: graph.add(node, model=model, **inputs)[0])[0])
    assert comfy.embeddings() == before


def test_progress_and_previews_arrive_and_cancel_stops_the_run(comfy, sevens):
    import websocket

    before, client = comfy.embeddings(), uuid.uuid4().hex
    socket = websocket.create_connection(f"{comfy.url.replace('http', 'ws')}/ws?clientId={client}", timeout=60)
    job = comfy.queue(training(comfy, sevens, steps=400)[0], client_id=client)
    steps, bar = [], []
    while not isinstance(message := socket.recv(), bytes):
        event = json.loads(message)
        if event["type"] == "cce.progress" and event["data"]["total"] == 400:
            steps.append(event["data"]["done"])
        elif event["type"] == "progress" and steps:
            bar.append(event["data"]["value"] / event["data"]["max"])
    comfy.post("interrupt")
    socket.close()
    assert b"JFIF" in message[:32]
    assert steps == sorted(steps) != []
    assert bar == sorted(bar)
    assert 0 < bar[-1] < 1
    with pytest.raises(NodeError, match="interrupted"):
        comfy.finish(job)
    assert comfy.embeddings() == before

    graph, word, _, _ = training(comfy, sevens)
    assert comfy.run(graph, alive=graph.add("ProbeEngineModels", nonce=word)[0])["alive"] == 0


def test_changed_pictures_are_read_again(comfy, sevens):
    (folder := comfy.base / "input" / "growing").mkdir()
    for count in (1, 2):
        to_pil(sevens.pictures[count]).save(folder / f"{count}.png")
        graph = Graph()
        images = comfy.run(graph, images=graph.add("CCELoadImages", folder="growing", size=512)[0])["images"]
        assert torch.equal(to_pictures(images), sevens.pictures[1 : count + 1])
    graph = Graph()
    with pytest.raises(NodeError, match=r"not in list|not in ComfyUI's folders"):
        comfy.run(graph, images=graph.add("CCELoadImages", folder="../input/growing", size=512)[0])


def test_the_nodes_register_with_diffusers_broken_and_say_what_to_install(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "diffusers.py").write_text("from huggingface_hub import cached_download")
    with Host.booted(tmp_path / "host", {"PYTHONPATH": str(tmp_path / "broken")}) as host:
        assert "lab" in host.get("object_info")["CCELoadErasedCheckpoint"]["input"]["required"]["model"][0]
        graph = Graph()
        with pytest.raises(NodeError, match=r"needs diffusers.*pip install"):
            host.run(graph, states=graph.encode(graph.lab()[1], "a"))


@pytest.mark.full_size
def test_a_full_size_checkpoint_from_the_stock_loader_matches_and_trains(comfy, full_size_file):
    (comfy.base / "models" / "checkpoints" / full_size_file.name).symlink_to(full_size_file)
    noisy, text = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)), "a photo of a church"
    graph = Graph()
    model, clip, vae = graph.add("CheckpointLoaderSimple", ckpt_name=full_size_file.name)[:3]
    images = comfy.give(graph, torch.rand(2, 80, 64, 3))
    word, _, prompt = graph.invert(model, clip, vae, images, steps=2, batch_size=1, resolution=64, vectors=2)[:3]
    both = graph.add(
        "ProbeBothPredictions", model=model, clip=clip, vae=vae, noisy=comfy.give(graph, noisy), text=text
    )[0]
    result = comfy.run(graph, word=word, both=both, states=graph.encode(clip, prompt))
    comfy.post("free", unload_models=True, free_memory=True)

    engine, embedding = Loader("cpu", "fp32").load(open_checkpoint(full_size_file)), saved(comfy, result["word"])
    from_file = predict(engine, noisy, 600, text)
    for ours in (result["both"]["engine"], from_file):
        assert torch.allclose(result["both"]["host"], ours, atol=1e-4)
    assert from_file.std() > 0.05
    assert embedding.vectors.shape == (2, 768)
    assert embedding.record["result"]["moved"] > 0
    assert embedding.record["model_fingerprint"] == engine.fingerprint
    assert torch.allclose(
        result["states"][0][0], engine.condition([f"a photo of a {embedding.token}"], embedding).states, atol=1e-4
    )
