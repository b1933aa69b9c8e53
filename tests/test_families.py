"""SD 2.x and SDXL: small pipelines with random weights against diffusers, and key names at full size."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from backbones import draw, predict
from references import diffusers_prediction
from safetensors.torch import load_file, save_file

from cce_engine import CCEError, erase, export, generate, inspect, invert, lab
from cce_engine.api.sources import open_erasure
from cce_engine.backbones.loader import Loader
from cce_engine.backbones.prediction_type import refuse_other_prediction
from cce_engine.core.choices import ERASURE_METHODS
from cce_engine.core.concepts import Concept
from cce_engine.erasers.methods import Eraser
from cce_engine.files.embeddings import load_embedding
from cce_engine.files.tensors import LazyTensor, TensorFile
from cce_engine.lab.full_size import ARCHITECTURES, SDXL_ARCHITECTURE, random_checkpoint
from cce_engine.probes.embedding.attempts import plan_attempts
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.sampling.pipeline import Pipeline
from cce_engine.weights import prediction
from cce_engine.weights.architecture import derive_architecture
from cce_engine.weights.checkpoint import open_checkpoint
from cce_engine.weights.erasures import read_erasure
from cce_engine.weights.families import SD1, SD2, SDXL
from cce_engine.weights.layouts import replacements
from cce_engine.weights.ldm import ldm_tensors, to_ldm
from cce_engine.weights.stored_text import as_stored

NOISY, TIME = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([600])


def stock_pipeline(folder):
    from diffusers import DiffusionPipeline

    loaded = DiffusionPipeline.from_pretrained(str(folder)).to(torch.float32)
    loaded.set_progress_bar_config(disable=True)
    return loaded


def test_states_predictions_and_pictures_are_diffusers_own(shaped, tmp_path):
    model, stock, path = (
        Loader("cpu").load(open_checkpoint(shaped)),
        stock_pipeline(shaped),
        tmp_path / "w.safetensors",
    )
    invert(shaped, "seven", path, images="lab-zeros", steps=3, vectors=2)
    embedding, tensors = load_embedding(path), load_file(path)
    if shaped.name == "sdxl":  # as the docs show it
        assert {key: tuple(value.shape) for key, value in tensors.items()} == {"clip_l": (2, 32), "clip_g": (2, 64)}
        stock.load_textual_inversion(tensors["clip_l"], "<w>", stock.tokenizer, stock.text_encoder)
        stock.load_textual_inversion(tensors["clip_g"], "<w>", stock.tokenizer_2, stock.text_encoder_2)
    else:
        stock.load_textual_inversion(str(path))
    for prompt, learned in (("a photo of a seven", None), ("a <w> in ink", embedding)):
        conditioning = model.condition([prompt], learned)
        ours = (conditioning.states, conditioning.pooled, predict(model, NOISY, TIME.item(), prompt, learned))
        for mine, theirs in zip(ours, diffusers_prediction(stock, prompt, NOISY, TIME), strict=True):
            assert mine is theirs is None or torch.allclose(mine, theirs, atol=1e-4)
        options = {"negative_prompt": "", "num_inference_steps": 4, "guidance_scale": 7.5, "output_type": "pt"}
        picture = stock(prompt, latents=model.starting_noise([0]), **options).images
        assert (draw(model, prompt, [0], learned, steps=4) - 255 * picture).abs().max() <= 1


@pytest.mark.core
def test_the_gradient_reaches_every_encoder_and_an_export_is_the_same_model(shaped, tmp_path):
    erased = erase(shaped, "uce", "seven", tmp_path / "uce.safetensors")
    merged = export(shaped, erased, tmp_path / "merged.safetensors")
    options = {"images": "lab-zeros", "guard": "sld-max", "steps": 2, "vectors": 2}
    moved, start = (
        invert(merged, "seven", tmp_path / f"{rate}.safetensors", learning_rate=rate, **options) for rate in (1, 1e-8)
    )
    assert all((new - old).abs().mean() > 0.1 for new, old in zip(moved.parts, start.parts, strict=True))
    options = {"prompt": "a {}", "count": 1, "embedding": tmp_path / "1.safetensors", "steps": 2}
    (first,), (second,) = (
        generate(merged, out=tmp_path / "a", **options),
        generate(shaped, erased=erased, out=tmp_path / "b", **options),
    )
    assert first.read_bytes() == second.read_bytes()
    assert inspect(tmp_path / "1.safetensors", merged)["trained_on_this_model"]


def test_every_attempt_of_the_search_trains(shaped, encoded_sevens):
    pipeline = Pipeline(Loader("cpu").load(open_checkpoint(shaped)))
    for attempt in plan_attempts(pipeline, Concept("seven"), 0.001, 0):
        trainer = Trainer(pipeline, encoded_sevens, Concept("seven"), attempt.settings)
        trainer.run()
        assert trainer.embedding("x").record["result"]["moved"] > 0


@pytest.mark.core
@pytest.mark.parametrize("objective", ["auto", "path"])
def test_bf16_training_follows_the_fp32_gradient(shaped, encoded_sevens, objective):
    def gradient(dtype):
        settings = Settings(steps=1, batch_size=4, objective=objective)
        trainer = Trainer(
            Pipeline(Loader("cpu", dtype).load(open_checkpoint(shaped))), encoded_sevens, Concept("seven"), settings
        )
        trainer.run()
        return trainer.vectors.grad.flatten()

    assert torch.cosine_similarity(gradient("bf16"), gradient("fp32"), 0) > 0.95


@pytest.mark.parametrize("method", ERASURE_METHODS)
def test_every_eraser_runs(shaped, method, tmp_path):
    least = Eraser(method).smallest() | ({} if method == "uce" else {"batch_size": 2})
    path = erase(shaped, method, "seven", tmp_path / "x.safetensors", sampling_steps=2, **least)
    assert read_erasure(path, open_checkpoint(shaped)).changes


@pytest.mark.parametrize("shaped", ["sdxl"], indirect=True)
def test_what_belongs_to_another_family_is_refused(shaped, tmp_path):
    invert(shaped, "seven", tmp_path / "xl.safetensors", images="lab-zeros", steps=1)
    with pytest.raises(CCEError, match=r"32 \+ 64 wide, but this model's words are 64 wide"):
        generate("lab", "{}", 1, tmp_path, embedding=tmp_path / "xl.safetensors")
    with pytest.raises(CCEError, match="has shape"):
        open_erasure(lab.DEMO_ERASURE, open_checkpoint(shaped))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("unet/config.json", {"in_channels": 9}, "an inpainting model"),
        ("unet/config.json", {"time_cond_proj_dim": 256}, "not Stable Diffusion's own kind.*time_cond_proj_dim"),
        ("unet/config.json", {"act_fn": "mish"}, "act_fn = mish"),
        ("scheduler/scheduler_config.json", {"sigma_data": 0.5}, "EDM noise schedule"),
    ],
)
def test_a_pipeline_that_would_be_computed_wrongly_is_refused(tmp_path, file, change, message):
    path = shutil.copytree(lab.MODEL, tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CCEError, match=message):
        open_checkpoint(tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "spread", "marker", "header", "config", "expected"),
    [
        (SD2, 0.2, {}, {}, None, True),
        (SD2, 0.05, {}, {}, None, False),
        (SD2, 0.2, {}, {}, "model:\n  params:\n    # parameterization: v\n", False),
        (SD1, 0.2, {}, {}, None, False),
        (SD1, 0.0, {}, {}, 'model:\r\n  params:\r\n    parameterization: "v"\r\n', True),
        (SDXL, 0.0, {"v_pred": None}, {}, None, True),
        (SDXL, 0.0, {"v_pred": None}, {}, "model:\n  params:\n    timesteps: 1000\n", True),
        (SDXL, 0.0, {"v_pred": None}, {}, "parameterization: eps\n", False),
        (SDXL, 0.0, {}, {}, "  target: sgm.modules.diffusionmodules.denoiser_scaling.VScaling\n", True),
        (SDXL, 0.0, {}, {}, "  # target: sgm.modules.diffusionmodules.denoiser_scaling.VScaling\n", False),
        (SDXL, 0.0, {}, {"modelspec.prediction_type": "v"}, None, True),
    ],
)
def test_a_single_files_prediction_type(tmp_path, family, spread, marker, header, config, expected):
    ldm = {prediction.TELLING_BIAS: LazyTensor.of(torch.tensor([-spread, spread]))} | marker
    if config:
        (tmp_path / "m.yaml").write_text(config)
    assert prediction.predicts_v(tmp_path / "m.ckpt", TensorFile("m", "", ldm, header), ldm, family) == expected


def test_a_wrong_prediction_type_is_noticed(base):
    refuse_other_prediction(base)
    as_v = replace(base.checkpoint, schedule=replace(base.checkpoint.schedule, predicts_v=True))
    with pytest.raises(CCEError, match="taken to predict v, but does not behave so"):
        refuse_other_prediction(Loader("cpu").load(as_v))


def test_no_verb_runs_a_model_under_the_wrong_prediction_type(tmp_path):
    config = shutil.copytree(lab.MODEL, tmp_path / "model") / "scheduler" / "scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"prediction_type": "v_prediction"}))
    with pytest.raises(CCEError, match="taken to predict v"):
        invert(tmp_path / "model", "zero", tmp_path / "x.safetensors", images="lab-zeros")
    with pytest.raises(CCEError, match="taken to predict v"):
        generate(tmp_path / "model", "a two", 1, tmp_path / "pictures")


def test_a_v_model_that_is_taken_for_a_noise_model_is_noticed(base, own_model, encoded_sevens):
    def as_v(module, inputs, noise):
        signal, spread = base.process.scales(base.process.times(seen["timesteps"].tolist()))
        return (noise - spread * seen["noisy"]) / signal

    seen = {}
    own_model.denoiser.time_proj.register_forward_pre_hook(lambda module, inputs: seen.update(timesteps=inputs[0]))
    own_model.denoiser.conv_in.register_forward_pre_hook(lambda module, inputs: seen.update(noisy=inputs[0]))
    own_model.denoiser.conv_out.register_forward_hook(as_v)
    with pytest.raises(CCEError, match="taken to predict eps"):
        refuse_other_prediction(own_model, encoded_sevens.moments[0, 0])


@pytest.mark.parametrize(("name", "counts"), [("sd2", [686, 372]), ("sdxl", [1680, 517])])
def test_full_size_names_are_those_of_diffusers_own_converter(name, counts):
    from diffusers.loaders import single_file_utils as theirs

    architecture = ARCHITECTURES[name]
    shapes, encoder = architecture.shapes, architecture.family.encoders[-1]
    numbers = {
        key: torch.tensor(index, dtype=torch.int16).expand(shape) for index, (key, shape) in enumerate(shapes.items())
    }
    stored = as_stored(to_ldm({key: LazyTensor.of(v) for key, v in numbers.items()}, architecture), architecture.family)
    derived = derive_architecture(ldm_tensors(stored))
    assert (derived.shapes, derived.family, derived.padding) == (shapes, architecture.family, architecture.padding)
    assert derived.unet["attention_head_dim"] == architecture.unet["attention_head_dim"]
    assert not derived.unusual_settings()
    ldm = {key: value.read() for key, value in stored.items()}
    converted = {
        "unet": theirs.convert_ldm_unet_checkpoint(dict(ldm), architecture.skeleton("unet").config),
        encoder.network: theirs.convert_open_clip_checkpoint(
            architecture.skeleton(encoder.network), ldm, encoder.stored
        ),
    }
    for (network, tensors), count in zip(converted.items(), counts, strict=True):
        found = {f"{network}.{key.removeprefix('text_model.')}": value for key, value in tensors.items()}
        wanted = [key for key in shapes if key.startswith(f"{network}.")]
        assert len(wanted) == count
        for key in wanted:
            assert (found[key].shape, found[key][(0,) * len(shapes[key])]) == (shapes[key], list(shapes).index(key)), (
                key
            )


def test_full_size_sdxl_erasures_find_their_layers(tmp_path):
    base = random_checkpoint(SDXL_ARCHITECTURE)
    unet = SDXL_ARCHITECTURE.skeleton("unet")
    layers = [name for name, layer in unet.named_modules() if isinstance(layer, torch.nn.Linear) and "attn2" in name]
    esd = {key: tuple(value.shape) for key, value in unet.named_parameters() if key.rsplit(".", 1)[0] in layers}
    uce = {key: shape for key, shape in esd.items() if "to_k" in key or "to_v" in key}
    lora = {
        f"{layer}.lora_{side}.weight": (4, width) if side == "down" else (height, 4)
        for side in ("down", "up")
        for layer, height, width in (
            ("lora_unet_input_blocks_8_1_transformer_blocks_9_attn2_to_k", 1280, 2048),
            ("lora_te1_text_model_encoder_layers_0_mlp_fc1", 3072, 768),
            ("lora_te2_text_model_encoder_layers_31_mlp_fc1", 5120, 1280),
        )
    }
    for count, shapes in {350: esd, 140: uce, 3: lora}.items():
        file = TensorFile("x", "", {key: LazyTensor(shape, None) for key, shape in shapes.items()})
        assert len(replacements(file, base)[0]) == count
    key = "down_blocks.2.attentions.0.transformer_blocks.9.attn2.to_k.weight"
    save_file({key: (base.weights[f"unet.{key}"].read() * 1.1).bfloat16()}, tmp_path / "esd.safetensors")
    assert [change.name for change in read_erasure(tmp_path / "esd.safetensors", base).changes] == [f"unet.{key}"]
    with pytest.raises(CCEError, match=r"family, SDXL, but the model is Stable Diffusion 1\.x"):
        read_erasure(tmp_path / "esd.safetensors", random_checkpoint())


@pytest.mark.parametrize(
    ("name", "room", "expected"), [("sd1", 4e9, False), ("sdxl", 3e9, True), ("sdxl", 3e10, False)]
)
def test_gradients_are_checkpointed_where_activations_would_not_fit(own_model, monkeypatch, name, room, expected):
    architecture = ARCHITECTURES[name]
    sized = {"checkpoint": random_checkpoint(architecture, own_model.text.tokenizer), "dtype": torch.bfloat16}
    monkeypatch.setattr("cce_engine.backbones.backbone.room_on", lambda device: room)
    replace(own_model, resolution=architecture.resolution, **sized).training_batcher()
    assert own_model.denoiser.is_gradient_checkpointing == expected
