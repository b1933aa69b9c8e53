"""One edit of the lab model, saved as each method's authors save theirs."""

import shutil
import sys
import types
from collections import defaultdict

import torch
from safetensors.torch import load_file, save_file
from transformers import CLIPTokenizer

from cce_engine import lab
from cce_engine.files.tensors import LazyTensor
from cce_engine.weights.ldm import to_ldm

TABLE = "text_encoder.embeddings.token_embedding.weight"


def part(tensors, network, prefix=""):
    return {prefix + name.split(".", 1)[1]: value for name, value in tensors.items() if name.startswith(f"{network}.")}


class Edit:
    """Low-rank, and on a grid that bf16 holds exactly, so that every layout can store the very same numbers."""

    def __init__(self, checkpoint, folder):
        generator = torch.Generator().manual_seed(0)
        self.checkpoint, self.folder = checkpoint, folder
        self.base = {name: lazy.read().float() for name, lazy in checkpoint.weights.items()}
        self.edited, self.lora = {}, {}
        for name, weight in self.base.items():
            if "attn2.to_k" in name or "attn2.to_v" in name:
                target = (weight + 0.02 * torch.randn(weight.shape, generator=generator)).bfloat16().float()
                self.edited[name] = target
                layer = "lora_" + name.removesuffix(".weight").replace(".", "_")
                rank = weight.shape[1]
                self.lora[f"{layer}.lora_up.weight"] = (target - weight) * 4
                self.lora[f"{layer}.lora_down.weight"] = torch.eye(rank)
                self.lora[f"{layer}.alpha"] = torch.tensor(rank / 4)
        self.whole = self.base | self.edited
        rows = self.base[TABLE].clone()
        rows[-3:] += 0.25
        self.text_edit = {TABLE: rows}

    def ldm(self, tensors):
        lazy = to_ldm({name: LazyTensor.of(value) for name, value in tensors.items()}, self.checkpoint.architecture)
        return {name: value.read() for name, value in lazy.items()}

    def compvis(self, tensors):
        extras = {name: torch.rand(1000) for name in ("betas", "alphas_cumprod", "posterior_mean_coef1", "logvar")}
        extras["cond_stage_model.transformer.text_model.embeddings.position_ids"] = torch.arange(77)[None]
        return self.ldm(tensors) | extras

    def ema(self, tensors):
        unet = {name: value for name, value in self.ldm(tensors).items() if name.startswith("model.")}
        copies = {"model_ema." + name[len("model.") :].replace(".", ""): value for name, value in unet.items()}
        return copies | {"model_ema.decay": torch.tensor(0.9999), "model_ema.num_updates": torch.tensor(9)}

    def pickle(self, name, content, **options):
        torch.save(content, self.folder / name, **options)
        return self.folder / name

    def safetensors(self, name, tensors, metadata=None):
        save_file({key: value.clone() for key, value in tensors.items()}, self.folder / name, metadata)
        return self.folder / name

    def lightning(self, name, state):
        """Its callbacks are keyed by a class from a package that the reader does not have."""
        path = "pytorch_lightning.callbacks.model_checkpoint"
        modules = {key: types.ModuleType(key) for key in ("pytorch_lightning", "pytorch_lightning.callbacks", path)}
        modules[path].ModelCheckpoint = callback = type("ModelCheckpoint", (), {"__module__": path})
        optimiser = [{"state": {0: {"exp_avg": torch.ones(3)}}}]
        content = {"state_dict": state, "callbacks": {callback: {"best_model_score": torch.tensor(0.1)}}}
        sys.modules.update(modules)
        try:
            return self.pickle(name, content | {"optimizer_states": optimiser, "epoch": 3, "global_step": 9})
        finally:
            for key in modules:
                del sys.modules[key]

    def nested(self, name, depth):
        modules = defaultdict(dict)
        for key, value in self.edited.items():
            outer, *inner = key.rsplit(".", depth)
            modules[outer][".".join(inner)] = value
        return self.pickle(name, dict(modules))

    def pipeline(self, name, added=(), pickled=False):
        folder = shutil.copytree(lab.MODEL, self.folder / name)
        weights = folder / "unet" / "diffusion_pytorch_model.safetensors"
        save_file(part(self.whole, "unet"), weights)
        if pickled:
            torch.save(load_file(weights), weights.with_suffix(".bin"))
            weights.unlink()
        if added:
            tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer")
            tokenizer.add_tokens(list(added))
            tokenizer.save_pretrained(folder / "tokenizer")
            grown = self.base | {TABLE: torch.cat([self.base[TABLE], self.base[TABLE][600 : 600 + len(added)]])}
            save_file(part(grown, "text_encoder", "text_model."), folder / "text_encoder" / "model.safetensors")
        return folder

    def text_folder(self, name):
        folder = shutil.copytree(lab.MODEL / "text_encoder", self.folder / name)
        save_file(part(self.base | self.text_edit, "text_encoder", "text_model."), folder / "model.safetensors")
        return folder

    def advunlearn(self, name):
        text = self.base | self.text_edit
        aliases = {key.replace("embeddings.", "embedding."): value for key, value in part(text, "text_encoder").items()}
        return self.pickle(name, part(text, "text_encoder", "text_encoder.text_model.") | aliases)


def peft_erasure(folder):
    """The bundled erasure's matrices as a LoRA that PEFT saves into `folder`, with alpha four times the rank.

    It leaves out the erasure's biases. Read at a scale of 1, it does not erase the seven.
    """
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig, get_peft_model

    edited = load_file(lab.BUNDLED[lab.DEMO_ERASURE])
    layers = {key.removesuffix(".weight"): value for key, value in edited.items() if value.ndim == 2}
    rank = max(value.shape[1] for value in layers.values())
    unet = UNet2DConditionModel.from_pretrained(lab.MODEL / "unet")
    model = get_peft_model(unet, LoraConfig(r=rank, lora_alpha=4 * rank, target_modules=list(layers)))
    for name, value in layers.items():
        layer = unet.get_submodule(name)
        down = torch.eye(rank, value.shape[1])
        layer.lora_A["default"].weight.data = down
        layer.lora_B["default"].weight.data = (value - layer.base_layer.weight.data) @ down.T / 4
    model.save_pretrained(folder)
    return folder


def with_gradient(tensors):
    return {name: value.clone().requires_grad_() for name, value in tensors.items()}


UNET_LAYOUTS = {
    "ESD CompVis, SalUn": lambda e: e.pickle("compvis-word_seven.pt", e.compvis(e.whole)),
    "ESD diffusers, old UCE, RECE, STEREO": lambda e: e.pickle("diffusers-seven-UNET.pt", part(e.whole, "unet")),
    "the same in torch's old container": lambda e: e.pickle(
        "old.pt", part(e.whole, "unet"), _use_new_zipfile_serialization=False
    ),
    "ESD nested by layer": lambda e: e.nested("esd-layers.pt", 1),
    "ESD nested by block": lambda e: e.nested("esd-blocks.pt", 2),
    "ESD bf16 safetensors": lambda e: e.safetensors(
        "esd.safetensors", {k: v.bfloat16() for k, v in part(e.edited, "unet").items()}
    ),
    "new UCE": lambda e: e.safetensors("uce.safetensors", part(e.edited, "unet")),
    "Selective Amnesia": lambda e: e.lightning("last.ckpt", e.compvis(e.whole) | e.ema(e.whole)),
    "Forget-Me-Not": lambda e: e.pipeline("fmn", added=("<s1>", "<s2>"), pickled=True),
    "MACE": lambda e: e.pipeline("LoRA_fusion_model"),
    "a UNet folder": lambda e: e.pipeline("whole").joinpath("unet").rename(e.folder / "only-unet"),
    "Ablating Concepts, CompVis delta": lambda e: e.pickle("delta_100.ckpt", {"state_dict": e.ldm(e.edited)}),
    "Ablating Concepts, diffusers delta": lambda e: e.pickle(
        "delta-100", {"unet": with_gradient(part(e.edited, "unet"))}
    ),
    "LECO": lambda e: e.safetensors("leco_last.safetensors", e.lora),
    "a whole single file": lambda e: e.safetensors("merged.safetensors", e.compvis(e.whole)),
}
TEXT_LAYOUTS = {
    "AdvUnlearn file": lambda e: e.advunlearn("TextEncoder-seven.pt"),
    "AdvUnlearn folder": lambda e: e.text_folder("seven_unlearned"),
    "Ablating Concepts, last rows": lambda e: e.pickle(
        "delta_rows.ckpt", {"state_dict": {"embed": e.text_edit[TABLE][-3:].clone()}}
    ),
    "Ablating Concepts, whole table": lambda e: e.pickle(
        "delta_table.ckpt", {"embed": torch.nn.Parameter(e.text_edit[TABLE])}
    ),
    "Ablating Concepts, diffusers embedding": lambda e: e.pickle(
        "delta.bin", {"unet": {}, "text_encoder": part(e.base | e.text_edit, "text_encoder", "text_model.")}
    ),
}
LAYOUTS = UNET_LAYOUTS | TEXT_LAYOUTS


def expected_weights(edit, layout):
    return edit.whole if layout in UNET_LAYOUTS else edit.base | edit.text_edit
