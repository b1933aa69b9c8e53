"""LoRAs as their libraries save them, against those libraries' own merges."""

import json

import pytest
import torch
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline, UNet2DConditionModel
from published import peft_erasure
from safetensors.torch import load_file, save_file
from transformers import CLIPTextModel

from cce_engine import CCEError, inspect, lab
from cce_engine.files.host_folders import weights_in
from cce_engine.weights.architecture import named_weights
from cce_engine.weights.checkpoint import open_checkpoint
from cce_engine.weights.erasures import read_erasure
from cce_engine.weights.ldm import to_ldm

pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern", "ignore:fan_in_fan_out", "ignore:PiSSA")
LAYER = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k"
UNET_LAYERS = ["to_k", "to_out.0", "proj_in", "conv1"]  # linear, and 1x1 and 3x3 convolutions
TEXT_LAYERS = ["q_proj", "fc1"]
SCALINGS = {
    "alpha": {},
    "rsLoRA": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"attn2.to_k": 2, "fc1": 6},
        "alpha_pattern": {r"^mid_block\..*": 1, "to_k": 7, "k": 99, "layers.0.self_attn.q_proj": 3},
    },
    "fan_in_fan_out": {"fan_in_fan_out": True},
}


def config(layers, **settings):
    from peft import LoraConfig

    torch.manual_seed(0)
    return LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": layers, "init_lora_weights": False} | settings)


def lab_network(network):
    return (UNet2DConditionModel if network == "unet" else CLIPTextModel).from_pretrained(lab.MODEL / network)


def with_adapter(network, **settings):
    from peft import get_peft_model

    return get_peft_model(lab_network(network), config(UNET_LAYERS if network == "unet" else TEXT_LAYERS, **settings))


def assert_merged(source, checkpoint, **networks):
    weights = read_erasure(source, checkpoint).applied_to(checkpoint).weights
    for network, module in networks.items():
        for name, expected in named_weights(network, module).items():
            assert torch.allclose(weights[name].read().float(), expected, atol=1e-5), name


@pytest.mark.parametrize("scaling", SCALINGS)
def test_pefts_folders_give_pefts_merge(checkpoint, tmp_path, scaling):
    merged = {}
    for network in ("unet", "text_encoder"):
        model = with_adapter(network, **SCALINGS[scaling])
        model.save_pretrained(tmp_path / network)
        merged[network] = model.merge_and_unload()
        assert_merged(tmp_path / network, checkpoint, **{network: merged[network]})
    assert_merged(tmp_path / "unet" / "adapter_model.safetensors", checkpoint, unet=merged["unet"])
    assert_merged(tmp_path, checkpoint, **merged)


def saved_by_diffusers(kind, model, folder, settings, has_header=True):
    """As diffusers' training scripts save. Gives the networks as diffusers merges them."""
    from diffusers.utils import convert_state_dict_to_diffusers
    from peft import get_peft_model_state_dict

    pipeline = kind.from_pretrained(model)
    networks = [name for name in ("unet", "text_encoder", "text_encoder_2") if name in pipeline.components]
    parts = {}
    for number, name in enumerate(networks):
        network = getattr(pipeline, name)
        # Its loader passes over the attention layers of a file that has convolutions too, so there are none here.
        layers = ["to_k", "to_out.0"] if name == "unet" else TEXT_LAYERS
        adapter = config(layers, lora_alpha=12 + 5 * number, **settings)
        network.add_adapter(adapter)
        parts[f"{name}_lora_layers"] = convert_state_dict_to_diffusers(get_peft_model_state_dict(network))
        if has_header:
            parts[f"{name}_lora_adapter_metadata"] = adapter.to_dict()
    kind.save_lora_weights(folder, **parts)
    pipeline = kind.from_pretrained(model)
    pipeline.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return {name: getattr(pipeline, name) for name in networks}


@pytest.mark.parametrize("scaling", ["alpha", "rsLoRA", "patterns", "no header"])
def test_diffusers_folders_give_diffusers_merge(checkpoint, tmp_path, scaling):
    has_header = scaling in SCALINGS
    merged = saved_by_diffusers(StableDiffusionPipeline, lab.MODEL, tmp_path, SCALINGS.get(scaling, {}), has_header)
    assert_merged(tmp_path, checkpoint, **merged)
    summary = read_erasure(tmp_path / "pytorch_lora_weights.safetensors", checkpoint).summary()
    assert ("records no alpha" in summary) != has_header


@pytest.mark.parametrize("shaped", ["sdxl"], indirect=True)
def test_each_of_sdxls_networks_has_its_own_scale(shaped, tmp_path):
    merged = saved_by_diffusers(StableDiffusionXLPipeline, shaped, tmp_path, {})
    assert_merged(tmp_path, open_checkpoint(shaped), **merged)


def test_a_unets_own_adapter_file_gives_its_merge(checkpoint, tmp_path):
    unet = lab_network("unet")
    unet.add_adapter(config(UNET_LAYERS))
    unet.save_lora_adapter(tmp_path)
    unet.fuse_lora()
    unet.unload_lora()
    assert_merged(tmp_path, checkpoint, unet=unet)


def test_pissa_is_refused_until_peft_has_converted_it(checkpoint, tmp_path):
    from peft import get_peft_model

    model = get_peft_model(lab_network("unet"), config(["to_k"], init_lora_weights="pissa"))
    model.save_pretrained(tmp_path / "pissa")
    with pytest.raises(CCEError, match="init_lora_weights = pissa"):
        read_erasure(tmp_path / "pissa", checkpoint)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    model.get_base_model().get_submodule(LAYER).lora_B["default"].weight.data += 0.1
    model.peft_config["default"].init_lora_weights = "pissa"
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    assert_merged(tmp_path / "plain", checkpoint, unet=model.merge_and_unload())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "is a DoRA adapter"),
        ({"lora_bias": True, "target_modules": ["to_out.0"]}, "lora_bias = True"),
        ({"bias": "all"}, "bias = all"),
        ({"modules_to_save": ["conv_out"]}, "modules_to_save"),
    ],
)
def test_what_peft_saves_beside_the_matrices_is_refused_by_name(checkpoint, tmp_path, settings, message):
    with_adapter("unet", **settings).save_pretrained(tmp_path)
    with pytest.raises(CCEError, match=message):
        read_erasure(tmp_path, checkpoint)


def test_the_bundled_erasure_survives_peft(checkpoint, tmp_path):
    erasure = read_erasure(peft_erasure(tmp_path), checkpoint)
    for key, expected in load_file(lab.BUNDLED[lab.DEMO_ERASURE]).items():
        if expected.ndim == 2:
            assert torch.allclose(erasure.weights[f"unet.{key}"].read(), expected, atol=1e-6)


@pytest.mark.comfy
def test_the_node_applies_pefts_folder_at_a_negative_strength(comfy, checkpoint):
    from comfy_host import Graph, NodeError

    folder = peft_erasure(comfy.base / "models" / "loras" / "peft-seven")
    expected = read_erasure(folder, checkpoint).scaled(checkpoint, -1.5).weights

    def applied(strength):
        graph = Graph()
        model, clip, _ = graph.lab()
        patched = graph.add("CCEApplyErasure", model=model, clip=clip, erasure="loras/peft-seven", strength=strength)
        return comfy.run(graph, weights=graph.add("ProbeWeights", model=patched[0], clip=patched[1])[0])["weights"]

    found = applied(-1.5)
    for key, tensor in to_ldm(expected, checkpoint.architecture).items():
        assert torch.allclose(found[key], tensor.read(), atol=1e-6), key
    with pytest.raises(NodeError, match="must not be 0"):
        applied(0)


def matrices(layer=LAYER, down="lora_A", up="lora_B"):
    return {f"{layer}.{down}.weight": torch.full((4, 64), 0.5), f"{layer}.{up}.weight": torch.full((128, 4), 0.5)}


def header(**settings):
    return {"lora_adapter_metadata": json.dumps({"r": 4, "lora_alpha": 8} | settings)}


KOHYA = "lora_unet_" + LAYER.replace(".", "_")
PROCESSOR = "unet." + LAYER.replace("to_k", "processor")


@pytest.mark.core
@pytest.mark.parametrize(
    ("tensors", "metadata", "scale"),
    [
        (matrices(KOHYA, "lora_down", "lora_up") | {f"{KOHYA}.alpha": torch.tensor(1)}, None, 0.25),
        (matrices(PROCESSOR, "to_k_lora.down", "to_k_lora.up"), None, 1),
        (matrices(), header(), 2),
        (matrices(), header(use_rslora=True), 4),
    ],
)
def test_scales_are_read_without_peft(checkpoint, tmp_path, tensors, metadata, scale):
    save_file(tensors, tmp_path / "x", metadata)
    name = f"unet.{LAYER}.weight"
    found = read_erasure(tmp_path / "x", checkpoint).weights[name].read()
    assert torch.equal(found, checkpoint.weights[name].read().float() + scale)


REFUSED = {
    "scale .* is unknown": (matrices(f"base_model.model.{LAYER}"), None),
    "config for .* is missing": (matrices(f"unet.{LAYER}"), {"lora_adapter_metadata": '{"text_encoder.r": 4}'}),
    "has rank 4, but its config says 2": (matrices(), header(rank_pattern={"to_k": 2})),
    "more than one alpha": (matrices() | {f"{LAYER}.alpha": torch.tensor(1)}, header()),
    "twice": (matrices() | matrices(f"unet.{LAYER}"), None),
    "header of x is damaged": (matrices(), {"lora_adapter_metadata": "{"}),
    "is not valid": (matrices(), header(alpha_pattern={"(": 1})),
    "not finite": (matrices(), header(lora_alpha=float("nan"))),
    "use_something_new = True": (matrices(), header(use_something_new=True)),
    "init_lora_weights = olora": (matrices(), header(init_lora_weights="olora")),
    "peft_type = IA3": ({f"{LAYER}.ia3_l": torch.ones(9), "b.ia3_l": torch.ones(9)}, header(peft_type="IA3")),
    "a DoRA": (matrices(KOHYA, "lora_down", "lora_up") | {f"{KOHYA}.dora_scale": torch.ones(128)}, None),
    "a LoHa": ({f"{KOHYA}.hada_w1_a": torch.ones(2), f"{KOHYA}.hada_w1_b": torch.ones(2)}, None),
    "a LoKr": ({f"{LAYER}.lokr_w1": torch.ones(2), f"{LAYER}.lokr_w2": torch.ones(2)}, None),
}


@pytest.mark.core
@pytest.mark.parametrize("message", REFUSED)
def test_a_lora_that_cannot_be_merged_as_trained_is_refused_by_cause(checkpoint, tmp_path, message):
    tensors, metadata = REFUSED[message]
    save_file(tensors, tmp_path / "x", metadata)
    with pytest.raises(CCEError, match=message):
        read_erasure(tmp_path / "x", checkpoint)


@pytest.mark.core
def test_pefts_file_without_its_config_is_refused_whatever_its_keys(checkpoint, tmp_path):
    save_file(matrices(), tmp_path / "adapter_model.safetensors")
    assert inspect(tmp_path)["layout"] == "LoRA, safetensors"
    with pytest.raises(CCEError, match=r"unknown.*adapter_config\.json"):
        read_erasure(tmp_path, checkpoint)


@pytest.mark.core
def test_a_loras_folder_is_one_entry_in_the_hosts_menus(tmp_path):
    for name in (
        "peft/adapter_config.json",
        "peft/adapter_model.safetensors",
        "peft/README.md",
        "both/unet/adapter_model.bin",
        "both/text_encoder/adapter_model.bin",
        "diffusers/pytorch_lora_weights.safetensors",
        "diffusers/another.safetensors",
        "pytorch_lora_weights.safetensors",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    names = {"peft", "both", "diffusers", "diffusers/another.safetensors", "pytorch_lora_weights.safetensors"}
    assert weights_in([tmp_path]) == {name: tmp_path / name for name in names}
