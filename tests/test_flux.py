"""FLUX.1, against diffusers' own pipeline."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_flux import difference, erase_anything, two_vectors, write_flux

import cce_engine as cce
from cce_engine import lab
from cce_engine.api.sources import open_erasure, open_model
from cce_engine.auditing.plan import Plan
from cce_engine.backbones.loader import Loader
from cce_engine.backbones.soundness import word_gradient
from cce_engine.core.concepts import Concept
from cce_engine.core.errors import CCEError
from cce_engine.files.embeddings import load_embedding
from cce_engine.lab.full_size import FLOW_ARCHITECTURE, random_checkpoint
from cce_engine.probes.noise import noisy_ddim
from cce_engine.sampling.pipeline import Pipeline, Sampler
from cce_engine.weights.folders import read_weights
from cce_engine.weights.lora import merge_lora
from cce_engine.weights.vocabulary import load_tokenizer

PROMPT = "A photo of a {}, by Day"
PAGE = Path(__file__).parents[1] / "docs" / "flux.md"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module", autouse=True)
def tokenizers_read_once():
    with patch("cce_engine.weights.checkpoint.load_tokenizer", cache(load_tokenizer)):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_flux(tmp_path_factory.mktemp("dev"))


@pytest.fixture(scope="module")
def schnell(tmp_path_factory):
    return write_flux(tmp_path_factory.mktemp("schnell"), is_dev=False)


@pytest.fixture(scope="module")
def flux(folder):
    return Loader("cpu").load(open_model(folder))


def pipe_from(folder):
    from diffusers import FluxPipeline

    pipe = FluxPipeline.from_pretrained(folder, torch_dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@torch.no_grad()
def assert_same(backbone, pipe, prompt, embedding=None, length=512, guidance=3.5):
    """The conditioning, the first prediction and a picture."""
    ours, noise = backbone.condition([prompt], embedding), backbone.starting_noise([0])
    states, pooled, _ = pipe.encode_prompt(prompt, max_sequence_length=length)
    assert difference(ours.states, states) < 1e-4
    assert difference(ours.pooled, pooled) < 1e-4
    calls = []
    with pipe.transformer.register_forward_hook(
        lambda _, __, given, output: calls.append((given, output[0])), with_kwargs=True
    ):
        picture = pipe(
            prompt_embeds=states,
            pooled_prompt_embeds=pooled,
            latents=pipe._pack_latents(noise, *noise.shape),
            height=32,
            width=32,
            num_inference_steps=2,
            guidance_scale=guidance,
            output_type="pt",
        ).images
    given, output = calls[1]
    noisy, velocity = (pipe._unpack_latents(each, 32, 32, 8) for each in (given["hidden_states"], output))
    predicted = backbone.predict(noisy, torch.tensor([0.5]), replace(ours, guidance=guidance))
    assert difference((predicted - noisy) / (1 - given["timestep"]), velocity) < 1e-3
    drawn = Pipeline(backbone, Sampler(2)).draw(prompt, [0], embedding)
    assert picture.std() > 0.02
    assert (drawn - 255 * picture).abs().max() < 0.6


def test_dev_matches_diffusers_with_and_without_an_embedding(folder, flux, tmp_path, monkeypatch):
    pipe = pipe_from(folder)
    assert_same(flux, pipe, PROMPT.format("church"))
    monkeypatch.chdir(tmp_path)
    two_vectors(flux.text.widths).save(Path("church.safetensors"))
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1], {"pipe": pipe})
    embedding = replace(load_embedding(Path("church.safetensors")), token="<church>")
    assert_same(flux, pipe, PROMPT.format("<church>"), embedding)


def test_schnell_matches_diffusers_and_has_its_own_steps(schnell):
    model = open_model(schnell)
    assert_same(Loader("cpu").load(model), pipe_from(schnell), PROMPT.format("church"), length=256, guidance=1.0)
    assert Plan(Concept("church")).sampler(model) == Sampler(4, 1.0, "Euler")
    with pytest.raises(CCEError, match="takes no other"):
        Plan(Concept("church"), guidance=3.5).sampler(model)


def test_pictures_are_encoded_as_diffusers_encodes_them(folder, flux):
    vae, pictures = pipe_from(folder).vae, torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    theirs = (vae.encode(pictures / 127.5 - 1).latent_dist.mean - 0.1159) * 0.3611
    assert difference(flux.encode(pictures)[:, 0], theirs) < 1e-4


def test_the_gradient_through_stored_weights_is_diffusers_own_and_survives_checkpointing(folder):
    backbone, pipe = Loader("cpu").load(open_model(folder)), pipe_from(folder)
    noisy, t = backbone.starting_noise([0]), torch.tensor([0.5])
    pipe.text_encoder_2.set_input_embeddings(pipe.text_encoder_2.shared)  # where learned vectors are spliced in
    plain = replace(backbone, denoiser=pipe.transformer)
    plain = replace(plain, text=replace(plain.text, networks=[pipe.text_encoder, pipe.text_encoder_2]))
    wanted = word_gradient(plain, noisy, t).split(backbone.text.widths, 1)
    for _ in range(2):
        for ours, theirs in zip(word_gradient(backbone, noisy, t).split(backbone.text.widths, 1), wanted, strict=True):
            assert difference(ours, theirs) < 1e-3
        backbone._checkpoint_gradients()


def test_weights_stay_in_their_stored_precision_and_an_erasure_shares_the_rest(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "fp8")
    save_file({key: each.to(torch.float8_e4m3fn) for key, each in load_file(folder / WEIGHTS).items()}, copy / WEIGHTS)
    save_file(erase_anything(128, 1), tmp_path / "lora.safetensors")
    model, loader = open_model(copy), Loader("cpu")
    tested = loader.load(open_erasure(tmp_path / "lora.safetensors", model).applied_to(model), model)
    base = loader.load(model)
    assert {each.dtype for each in base.denoiser.parameters() if each.ndim == 2} == {torch.float8_e4m3fn}
    assert base.text.networks[1].encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.bfloat16
    assert sum(ours is not theirs for ours, theirs in zip(tested.weights, base.weights, strict=True)) == 2
    pipe = pipe_from(copy)
    pipe.load_lora_weights(tmp_path / "lora.safetensors")
    assert_same(tested, pipe, "a church")
    drawn = (Pipeline(each, Sampler(1)).draw("a church", [0]) for each in (tested, base))
    assert not torch.equal(*drawn)


def test_erase_anythings_layout_fits_the_full_architecture(tmp_path):
    save_file(erase_anything(3072, 19), tmp_path / "lora.safetensors")
    merged = merge_lora(read_weights(tmp_path / "lora.safetensors"), random_checkpoint(FLOW_ARCHITECTURE))
    assert len(merged) == 38
    assert (
        sum(torch.Size(shape).numel() for name, shape in FLOW_ARCHITECTURE.shapes.items() if name.startswith("unet."))
        == 11_901_408_320
    )


@pytest.mark.parametrize(
    ("method", "options", "changed"),
    [
        ("uce", {}, r"(context_embedder|time_text_embed\.text_embedder\.linear_1)\.weight"),
        ("esd-x", {"steps": 2, "sampling_steps": 1}, r"(single_)?transformer_blocks\.0\.attn\.(to|add)_.*"),
    ],
)
def test_the_erasers_write_the_published_layouts_and_read_them_back(folder, flux, tmp_path, method, options, changed):
    """With one sampling step ESD trains on pure noise alone, where only the velocity has anything to teach."""
    path = cce.erase(folder, method, "church", tmp_path / "erasure.safetensors", **options)
    names = set(load_file(path))
    assert names == {name for name in load_file(folder / WEIGHTS) if re.fullmatch(changed, name)}
    erasure = open_erasure(path, flux.checkpoint)
    assert erasure.layout.startswith("transformer weights, diffusers names")
    assert erasure.changed > len(names) / 2
    assert not erasure.is_from_other_base


def test_training_moves_both_parts_of_the_embedding_in_proportion(schnell, tmp_path):
    path = tmp_path / "zero.safetensors"
    cce.invert(schnell, "zero", path, images=lab.ZEROS, steps=2, batch_size=1)
    text, saved = Loader("cpu").load(open_model(schnell)).text, load_file(path)
    starts = text.clip.table[text.clip.plain_ids("object")], text.table[text.plain_ids("object")]
    for key, start in zip(("clip_l", "t5xxl"), starts, strict=True):
        assert 0.5 < (saved[key] - start).norm() / start.norm() < 3
    assert len(cce.generate(schnell, "a {}", 1, tmp_path / "drawn", embedding=path)) == 1


def test_a_words_vector_stands_for_the_word_in_both_encoders(flux):
    word = flux.text.embedding("<word>", flux.text.words(flux.text.plain_ids("Church")))
    learned, typed = flux.condition(["a <word> by day"], word), flux.condition(["a Church by day"])
    assert difference(learned.states, typed.states) < 1e-5
    assert difference(learned.pooled, typed.pooled) < 1e-5


def test_the_noise_probes_solver_is_eulers_without_its_noise(flux):
    latents, noise = flux.starting_noise([0]), flux.starting_noise([1])
    steps = (solver.step(1, latents, noise) for solver in (noisy_ddim(flux, 4, 0, 1, [0]), flux.process.solver("", 4)))
    assert difference(*steps) < 1e-5


def test_what_is_written_for_unets_is_refused_by_name_before_loading(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Loader, "load", lambda *_: pytest.fail("It loaded the model."))
    out, lora, gguf = tmp_path / "out.safetensors", tmp_path / "lora.safetensors", tmp_path / "flux.gguf"
    save_file(erase_anything(128, 1), lora)
    save_file({"lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight": torch.ones(2, 2)}, tmp_path / "kohya")
    save_file({"down_blocks.0.attentions.0.down.weight": torch.ones(2, 2)}, tmp_path / "receler")
    gguf.write_bytes(b"GGUF" + bytes(60))
    cases = {
        "Exporting .* not with FLUX.1": lambda: cce.export(folder, lora, out),
        "The check .* not with FLUX.1": lambda: cce.check(folder),
        "Hardening .* not with FLUX.1": lambda: cce.harden(folder, "church", out),
        "Receler .* not with FLUX.1": lambda: cce.inspect(tmp_path / "receler", folder),
        "single-file names": lambda: cce.inspect(tmp_path / "kohya", folder),
        "a GGUF file": lambda: open_model(gguf),
        "a FluxPipeline in memory": lambda: open_model(pipe_from(folder)),
        "another model family, Stable Diffusion 3 or Flux": lambda: cce.inspect(lora, "lab"),
        "match nothing": lambda: cce.inspect(lab.DEMO_ERASURE, folder),
    }
    for message, call in cases.items():
        with pytest.raises(CCEError, match=message):
            call()
    for method in ("esd-u", "sa", "fmn", "ac", "ac-noise"):
        with pytest.raises(CCEError, match=f"{method} is written for a UNet"):
            cce.erase(folder, method, "church", out)
    for guard in ("np", "sld-max", "safree"):
        with pytest.raises(CCEError, match=f"{guard} acts through classifier-free guidance"):
            cce.audit(folder, "church", tmp_path / "audit", guard=guard)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"_class_name": "FluxKontextPipeline"}, "another model family, FluxKontextPipeline"),
        ("transformer/config.json", {"in_channels": 384}, "in_channels = 384"),
        ("transformer/config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, "by bitsandbytes"),
        ("scheduler/scheduler_config.json", {"use_beta_sigmas": True}, "use_beta_sigmas"),
    ],
)
def test_other_kinds_of_folder_are_refused_by_name(folder, tmp_path, file, change, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | change))
    with pytest.raises(CCEError, match=message):
        open_model(copy)
