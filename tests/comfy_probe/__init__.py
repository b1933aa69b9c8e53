"""Nodes for tests only: they carry values between a running ComfyUI and the test."""

import gc
import importlib
import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch


class Anything(str):
    def __ne__(self, other):
        return False


ANY = Anything("*")


def probe(returns=(ANY,), output=False, **inputs):
    def make(function):
        members = {"FUNCTION": "run", "CATEGORY": "probe", "RETURN_TYPES": returns, "OUTPUT_NODE": output}
        members["INPUT_TYPES"] = classmethod(lambda cls: {"required": {name: (kind,) for name, kind in inputs.items()}})
        members["run"] = lambda self, **values: (function(**values),)
        name = "Probe" + function.__name__.title().replace("_", "")
        NODE_CLASS_MAPPINGS[name] = type(name, (), members)

    return make


NODE_CLASS_MAPPINGS = {}


def pack(module):
    root = next(name for name in sys.modules if name.endswith("ComfyUI-CCE"))
    return importlib.import_module(f"{root}.{module}")


@probe(output=True, value=ANY, path="STRING")
def save(value, path):
    torch.save(value, path)


@probe(path="STRING")
def load(path):
    return torch.load(path)


@probe(model="MODEL", clip="CLIP")
def weights(model, clip):
    """What the host really computes with, once it has loaded the patches itself."""
    import comfy.model_management

    comfy.model_management.load_models_gpu([model, clip.patcher], force_patch_weights=True, force_full_load=True)
    found = {f"model.{key}": value for key, value in model.model.state_dict().items()}
    found |= {
        key.replace("clip_l.", "cond_stage_model."): value for key, value in clip.cond_stage_model.state_dict().items()
    }
    return {key: value.clone() for key, value in found.items()}


@probe(model="MODEL", clip="CLIP", vae="VAE", noisy=ANY, text="STRING")
def both_predictions(model, clip, vae, noisy, text):
    """The noise at timestep 600, by the host and by the engine's copy of the same wires."""
    import comfy.model_management

    ((states, extras),) = clip.encode_from_tokens_scheduled(clip.tokenize(text))
    sizes = model.model.encode_adm(width=8 * noisy.shape[3], height=8 * noisy.shape[2], **extras)
    comfy.model_management.load_models_gpu([model])
    sigma = model.get_model_object("model_sampling").sigmas[600:601]
    scaled = noisy * (1 + sigma**2).sqrt()
    host = (scaled - model.model.apply_model(scaled, sigma, c_crossattn=states, y=sizes)) / sigma
    with torch.inference_mode(False), torch.no_grad():
        checkpoint, _ = pack("nodes.host.wires").read_wires(model, clip, vae)
        engine = pack("cce_engine.backbones.loader").Loader("cpu", "fp32").load(checkpoint)
        ours = engine.predict(noisy, engine.process.times([600]), engine.condition([text]))
    return {"host": host, "engine": ours, "fingerprint": engine.fingerprint}


@probe(returns=("CLIP",), clip="CLIP")
def unchecked(clip):
    """With the host's own tokenizer, as a stock loader gives it."""
    clip = clip.clone()
    clip.tokenizer = clip.tokenizer.unchecked
    return clip


@probe(text="STRING")
def wording(text):
    return pack("nodes.wording").in_node_words(text)


@probe(flag="STRING")
def precision(flag):
    """For an Apple GPU, had the host been started with this flag. The host's choice does not touch that device."""
    import comfy.model_management as memory

    with patch.object(memory.args, flag, True, create=True), patch.object(memory, "FORCE_FP32", flag == "force_fp32"):
        return pack("nodes.host.wires").host_dtype(torch.device("mps"))


@probe(nonce="STRING")
def tensors(nonce):
    """How many tensors are alive."""
    gc.collect()
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


@probe(nonce="STRING")
def engine_models(nonce):
    """How many of the engine's UNets are alive."""
    gc.collect()
    return sum(type(thing).__name__ == "UNet2DConditionModel" for thing in gc.get_objects())


@probe(returns=("MODEL",), model="MODEL")
def deaf(model):
    """A model whose cross-attention ignores the prompt, so that no gradient reaches an embedding."""
    model = model.clone()
    names = [key for key in model.model.state_dict() if ".attn2.to_k" in key or ".attn2.to_v" in key]
    model.add_patches({key: ("set", (torch.zeros(1),)) for key in names})
    return model


@probe(returns=("CLIP",), folder="STRING", length="INT")
def flux_text(folder, length):
    """What DualCLIPLoader makes, but at a diffusers folder's sizes, since that node builds only T5-XXL."""
    import comfy.sd
    import comfy.sd1_clip
    import comfy.utils
    import folder_paths

    parts = [Path(folder, part) for part in ("text_encoder", "text_encoder_2")]
    clip_l, t5 = (comfy.utils.load_torch_file(str(part / "model.safetensors")) for part in parts)
    clip_l = {f"text_model.{key.removeprefix('text_model.')}": weight for key, weight in clip_l.items()}
    table = clip_l[key := "text_model.embeddings.token_embedding.weight"]
    clip_l[key] = torch.nn.functional.pad(table, (0, 0, 0, 49408 - len(table)))
    configs = [json.loads((part / "config.json").read_text()) for part in parts]
    configs[1].pop("dense_act_fn")  # the host has another name for it
    options = {"model_config": configs[0], "t5xxl_model_config": configs[1], "dtype": torch.float32}
    embeddings = folder_paths.get_folder_paths("embeddings")
    clip = comfy.sd.load_text_encoder_state_dicts([clip_l, t5], embeddings, comfy.sd.CLIPType.FLUX, options)
    first = comfy.sd1_clip.SDTokenizer(
        f"{folder}/tokenizer", embedding_directory=embeddings, embedding_size=table.shape[1]
    )
    clip.cond_stage_model.clip_l.special_tokens = {
        "start": first.start_token,
        "end": first.end_token,
        "pad": first.pad_token,
    }
    clip.tokenizer.clip_l = first
    clip.tokenizer.t5xxl.embedding_size, clip.tokenizer.t5xxl.min_length = configs[1]["d_model"], length
    return clip


@probe(returns=("VAE",), folder="STRING")
def small_vae(folder):
    """VAELoader builds only the full size."""
    return pack("nodes.host.native").native_vae(pack("cce_engine.weights.checkpoint").open_checkpoint(folder))


@probe(model="MODEL", clip="CLIP", vae="VAE", text="STRING", embedding="STRING")
def engine_flux(model, clip, vae, text, embedding):
    """What the engine makes of the wires, and how many of its matrices are not the host's own."""
    with torch.inference_mode(False), torch.no_grad():
        checkpoint, _ = pack("nodes.host.wires").read_wires(model, clip, vae)
        engine = pack("cce_engine.backbones.loader").Loader("cpu", "fp32", 32).load(checkpoint)
        learned = pack("cce_engine.files.embeddings").load_embedding(Path(embedding)) if embedding else None
        sampling, conditioning = pack("cce_engine.sampling.pipeline"), engine.condition([text], learned)
        (latent,) = sampling.Pipeline(engine, sampling.Sampler(2)).sample(text, [1], learned)
        theirs = {weight.untyped_storage().data_ptr() for weight in model.model.state_dict().values()}
        matrices = [weight for weight in engine.denoiser.parameters() if weight.ndim == 2]
        return {
            "states": conditioning.states,
            "pooled": conditioning.pooled,
            "latent": latent,
            "picture": engine.decode(latent),
            "fingerprint": engine.fingerprint,
            "copied": sum(weight.untyped_storage().data_ptr() not in theirs for weight in matrices),
            "bytes": min(weight.itemsize for weight in matrices),
        }
