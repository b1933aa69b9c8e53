"""A CLIP with random weights, which reads the lab's words and pictures."""

import shutil

import torch
from transformers import CLIPConfig, CLIPModel

from cce_engine import lab


def save_small_clip(folder, tokenizer):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    words = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    text, vision = small | words | {"vocab_size": len(tokenizer)}, small | {"image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    clip = CLIPModel(CLIPConfig(text_config=text, vision_config=vision)).eval()
    shutil.copytree(lab.MODEL / "tokenizer", folder)
    clip.save_pretrained(folder)
    shutil.copy(lab.JUDGE / "preprocessor_config.json", folder)
    return clip
