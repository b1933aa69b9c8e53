import os
import shutil
import subprocess
import sys

import pytest
import torch
from backbones import draw
from published import Edit
from safetensors.torch import load_file, save_file

from cce_engine import CCEError, erase, export, generate, invert, lab
from cce_engine.backbones.loader import Loader
from cce_engine.core.concepts import Concept
from cce_engine.files.tensors import LazyTensor
from cce_engine.lab.full_size import SD1_ARCHITECTURE
from cce_engine.lab.words import STYLES, TRAINED_DIGITS
from cce_engine.weights.architecture import derive_architecture
from cce_engine.weights.checkpoint import open_checkpoint
from cce_engine.weights.fingerprint import fingerprint_of
from cce_engine.weights.ldm import to_ldm
from cce_engine.weights.vocabulary import Vocabulary


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(lab.MODEL, tmp_path / "model")


@pytest.mark.parametrize(
    "concept", [*map(Concept, TRAINED_DIGITS), *(Concept(name, "style") for name in STYLES)], ids=str
)
def test_the_lab_model_draws_every_trained_concept(base, rate, concept):
    assert rate(draw(base, concept.prompt(), range(30)), concept.name) >= 0.9


def test_the_lab_model_does_not_know_zero(base, rate):
    assert rate(draw(base, "a photo of a zero", range(40)), "zero") <= 0.05


def test_the_lab_files_stay_small():
    assert sum(path.stat().st_size for path in lab.ASSETS.rglob("*") if path.is_file()) < 15e6


@pytest.mark.core
def test_older_folders_load_alike(folder, base):
    """Stable Diffusion 1.4's own folder has the VAE's old attention names and the text encoder's position_ids."""
    vae, text = folder / "vae" / "diffusion_pytorch_model.safetensors", folder / "text_encoder" / "model.safetensors"
    renamed = {
        key.replace(".to_q.", ".query.").replace(".to_out.0.", ".proj_attn."): v.float()
        for key, v in load_file(vae).items()
    }
    vae.unlink()
    save_file(renamed, vae.with_suffix(".fp16.safetensors"))
    bare = {key.removeprefix("text_model."): value.float() for key, value in load_file(text).items()}
    save_file(bare | {"text_model.embeddings.position_ids": torch.arange(77)[None]}, text)
    model = Loader("cpu").load(open_checkpoint(folder))
    assert model.fingerprint == base.fingerprint == fingerprint_of(base.checkpoint)
    assert torch.equal(draw(model, "a two", [1]), draw(base, "a two", [1]))


@pytest.mark.core
def test_a_folder_with_a_part_missing_is_refused(folder):
    weights = folder / "text_encoder" / "model.safetensors"
    save_file(
        {key: value.clone() for key, value in load_file(weights).items() if "final_layer_norm" not in key}, weights
    )
    with pytest.raises(CCEError, match=r"lacks weights.*final_layer_norm"):
        open_checkpoint(folder)
    (folder / "tokenizer" / "merges.txt").unlink()
    with pytest.raises(CCEError, match="holds no tokenizer"):
        open_checkpoint(folder)
    shutil.rmtree(folder / "vae")
    with pytest.raises(CCEError, match="no vae folder"):
        open_checkpoint(folder)


def test_a_hub_id_loads_through_the_hubs_cache(tmp_path, base):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(lab.MODEL, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    script = (
        "from cce_engine.weights.checkpoint import open_checkpoint\n"
        "from cce_engine.weights.fingerprint import fingerprint_of\n"
        "print(fingerprint_of(open_checkpoint('someone/tiny'))); open_checkpoint('someone/absent')"
    )
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=offline, capture_output=True, text=True)
    assert result.stdout.split()[-1] == base.fingerprint
    assert "someone/absent is no local path, and the Hugging Face Hub did not give it" in result.stderr


@pytest.mark.core
def test_single_files_that_are_not_whole_or_of_another_family_are_refused(checkpoint, tmp_path):
    edit = Edit(checkpoint, tmp_path)
    whole = edit.compvis(edit.base)
    cases = {
        "no text encoder or VAE": {key: value for key, value in whole.items() if key.startswith("model.")},
        "an inpainting model": whole | {"model.diffusion_model.input_blocks.0.0.weight": torch.ones(64, 9, 3, 3)},
        "Flux": {"model.diffusion_model.double_blocks.0.img_attn.qkv.weight": torch.ones(2, 2)},
        "Stable Diffusion 3": {"model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight": torch.ones(2, 2)},
        "Playground": whole | {"edm_mean": torch.ones(4)},
        "vocabulary of its own": whole,
    }
    for message, tensors in cases.items():
        with pytest.raises(CCEError, match=message):
            open_checkpoint(edit.safetensors(f"{message}.safetensors", tensors))


def test_full_size_names_are_those_of_diffusers_own_converter():
    from diffusers.loaders import single_file_utils as theirs

    shapes = SD1_ARCHITECTURE.shapes
    numbers = {name: torch.tensor(float(index)).expand(shape) for index, (name, shape) in enumerate(shapes.items())}
    lazy = to_ldm({name: LazyTensor.of(value) for name, value in numbers.items()}, SD1_ARCHITECTURE)
    assert derive_architecture(lazy).shapes == shapes
    ldm = {name: value.read() for name, value in lazy.items()}
    converted = {
        "unet": theirs.convert_ldm_unet_checkpoint(dict(ldm), SD1_ARCHITECTURE.skeleton("unet").config),
        "vae": theirs.convert_ldm_vae_checkpoint(dict(ldm), SD1_ARCHITECTURE.skeleton("vae").config),
        "text_encoder": theirs.convert_ldm_clip_checkpoint(dict(ldm)),
    }
    assert [len(tensors) for tensors in converted.values()] == [686, 248, 196]
    for network, tensors in converted.items():
        for key, value in tensors.items():
            expected = numbers[f"{network}.{key.removeprefix('text_model.')}"]
            assert (value.shape, value[(0,) * value.ndim]) == (expected.shape, expected[(0,) * value.ndim]), key


@pytest.mark.full_size
def test_full_size_erasures_find_their_layers(full_size_file, tmp_path):
    from cce_engine.backbones.student import is_cross_attention
    from cce_engine.weights.erasures import read_erasure

    base = open_checkpoint(full_size_file)
    assert base.tokenizer("a photo of a cat").input_ids == [49406, 320, 1125, 539, 320, 2368, 49407]
    esd = {name[5:]: (lazy.read() * 1.1).bfloat16() for name, lazy in base.weights.items() if is_cross_attention(name)}
    layer = "lora_unet_down_blocks_0_attentions_0_proj_in"
    files = {
        80: esd,
        32: {key: value.float() for key, value in esd.items() if ".to_k." in key or ".to_v." in key},
        1: {f"{layer}.lora_down.weight": torch.ones(4, 320, 1, 1), f"{layer}.lora_up.weight": torch.ones(320, 4, 1, 1)},
    }
    for count, tensors in files.items():
        save_file(tensors, tmp_path / f"{count}.safetensors")
        assert len(read_erasure(tmp_path / f"{count}.safetensors", base).changes) == count


def test_a_pipeline_of_other_sizes_goes_through_every_verb(tmp_path):
    """Saved by diffusers itself: another vocabulary, VAE factor, scheduler and prediction type than the lab's."""
    from diffusers import AutoencoderKL, DDIMScheduler, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    letters = [*"abcdefghijklmnopqrstuvwxyz-"]
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    }
    coders = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 16], "norm_num_groups": 4}
    text = CLIPTextConfig(
        vocab_size=len(tokens), hidden_size=24, intermediate_size=8, num_hidden_layers=1, num_attention_heads=3
    )
    stock = StableDiffusionPipeline(
        AutoencoderKL(**coders, **sizes),
        CLIPTextModel(text),
        Vocabulary({token: index for index, token in enumerate(tokens)}, []).tokenizer(),
        UNet2DConditionModel(sample_size=8, cross_attention_dim=24, attention_head_dim=[2, 4], **blocks, **sizes),
        PNDMScheduler(prediction_type="v_prediction", steps_offset=1, skip_prk_steps=True),
        None,
        None,
        requires_safety_checker=False,
    )
    stock.tokenizer.model_max_length = 77
    stock.save_pretrained(tmp_path / "tiny")
    erased = erase(tmp_path / "tiny", "uce", "cat", tmp_path / "uce.safetensors")
    merged = export(tmp_path / "tiny", erased, tmp_path / "merged.safetensors")
    invert(merged, "cat", tmp_path / "cat.safetensors", images="lab-zeros", steps=2)
    options = {"prompt": "a {}", "count": 1, "embedding": tmp_path / "cat.safetensors", "steps": 2}
    pictures = generate(merged, out=tmp_path / "a", **options) + generate(
        tmp_path / "tiny", erased=erased, out=tmp_path / "b", **options
    )
    assert pictures[0].read_bytes() == pictures[1].read_bytes()

    model = Loader("cpu").load(open_checkpoint(tmp_path / "tiny"))
    stock.scheduler = DDIMScheduler.from_config(stock.scheduler.config, clip_sample=False, set_alpha_to_one=False)
    theirs = stock("a cat", latents=model.starting_noise([0]), num_inference_steps=4, output_type="pt").images
    assert (draw(model, "a cat", [0], steps=4) - 255 * theirs).abs().max() <= 1
