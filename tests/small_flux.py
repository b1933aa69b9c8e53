"""FLUX.1 with random weights and few layers. It is narrow, unless CCE_FULL_WIDTH=1 asks for the real widths."""

import os
from dataclasses import replace

import diffusers
import torch
from torch import nn

from cce_engine.backbones.loader import assembled
from cce_engine.files.embeddings import Embedding
from cce_engine.lab.full_size import FLOW_ARCHITECTURE, random_checkpoint

IS_FULL_WIDTH = os.environ.get("CCE_FULL_WIDTH") == "1"
SHALLOW = {
    "unet": {"num_layers": 1, "num_single_layers": 1},
    "text_encoder": {"num_hidden_layers": 2},
    "text_encoder_2": {"num_layers": 1 if IS_FULL_WIDTH else 2},
    "vae": {"sample_size": 32},
}
NARROW = {
    "unet": {"num_attention_heads": 1, "joint_attention_dim": 48, "pooled_projection_dim": 32},
    "text_encoder": {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2},
    "text_encoder_2": {"d_model": 48, "d_ff": 64, "num_heads": 2},
    "vae": {"block_out_channels": [32] * 4, "layers_per_block": 1},
}
LORA_LAYERS = ("add_q_proj", "add_k_proj")


def write_flux(folder, is_dev=True, has_real_vae=False):
    """In bf16 and by diffusers, as the released folders are."""
    narrow = {} if IS_FULL_WIDTH else NARROW | ({"vae": {}} if has_real_vae else {})
    configs = {name: getattr(FLOW_ARCHITECTURE, name) | SHALLOW[name] | narrow.get(name, {}) for name in SHALLOW}
    configs["unet"]["guidance_embeds"] = is_dev
    checkpoint = random_checkpoint(replace(FLOW_ARCHITECTURE, **configs))
    weights = {lazy: nn.Parameter(lazy.read().bfloat16(), False) for lazy in checkpoint.weights.values()}
    weights[checkpoint.weights["text_encoder_2.shared.weight"]] *= 512  # T5's words are far longer than CLIP's
    parts = {name: assembled(checkpoint, name, weights, torch.device("cpu")) for name in configs}
    checkpoint.tokenizer.model_max_length = 77
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if is_dev else 1.0, use_dynamic_shifting=is_dev),
        transformer=parts.pop("unet"),
        tokenizer=checkpoint.tokenizer,
        tokenizer_2=checkpoint.tokenizer_2,
        **parts,
    ).save_pretrained(folder)
    return folder


def two_vectors(widths):
    generator = torch.Generator().manual_seed(0)
    clip, t5 = (torch.randn(2, width, generator=generator) for width in widths)
    return Embedding("<word>", torch.cat([0.1 * clip, 30 * t5], 1), {}, widths[0], "t5xxl")


def erase_anything(width, blocks):
    """The layout of EraseAnything's released file."""
    generator, shapes = torch.Generator().manual_seed(0), {"A": (8, width), "B": (width, 8)}
    return {
        f"transformer.transformer_blocks.{block}.attn.{layer}.lora_{part}.weight": (
            torch.randn(shape, generator=generator) / width**0.25
        ).bfloat16()
        for block in range(blocks)
        for layer in LORA_LAYERS
        for part, shape in shapes.items()
    }


def difference(ours, theirs):
    error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
    print(f"relative difference: {error:.1e}")
    return error
