"""A checkpoint's text encoders as ComfyUI's own CLIP, at the checkpoint's sizes."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.sd1_clip
import comfy.sdxl_clip
import comfy.supported_models_base
import folder_paths
import torch
from transformers import CLIPTextConfig

from ...cce_engine.files.tensors import LazyTensor
from ...cce_engine.weights.checkpoint import Checkpoint
from ...cce_engine.weights.families import SD1, SD2, SDXL, Encoder
from ...cce_engine.weights.stored_text import PROJECTION, under, with_idle_layer
from ...cce_engine.weights.vocabulary import Vocabulary, load_tokenizer
from .native import fill


@cache
def host_tokenizer() -> Any:
    return load_tokenizer(Path(comfy.sd1_clip.__file__).with_name("sd1_tokenizer"))


class _TwoTokenizers(comfy.sdxl_clip.SDXLTokenizer):
    def __init__(self, makers: list[Any], **options: Any) -> None:
        self.clip_l, self.clip_g = (make(**options) for make in makers)


class _TwoEncoders(comfy.sdxl_clip.SDXLClipModel):
    def __init__(self, makers: list[Any], **options: Any) -> None:
        torch.nn.Module.__init__(self)
        self.clip_l, self.clip_g = (make(**options) for make in makers)
        self.dtypes = {options["dtype"]}


def native_clip(checkpoint: Checkpoint) -> Any:
    family = checkpoint.architecture.family
    parts = list(
        zip(family.encoders, checkpoint.architecture.padding or [checkpoint.tokenizer.pad_token_id], strict=True)
    )
    encoders = [partial(_encoder, checkpoint, *part) for part in parts]
    with Vocabulary.of(checkpoint.tokenizer).in_folder() as folder:
        tokenizers = [partial(_tokenizer, checkpoint, *part, folder) for part in parts]
        if family == SDXL:
            makers = partial(_TwoTokenizers, tokenizers), partial(_TwoEncoders, encoders)
        else:
            letter = family.encoders[0].key[-1]
            makers = (
                partial(comfy.sd1_clip.SD1Tokenizer, clip_name=letter, tokenizer=tokenizers[0]),
                partial(comfy.sd1_clip.SD1ClipModel, clip_name=letter, clip_model=encoders[0]),
            )
        options = {"dtype": torch.float32, "initial_device": torch.device("cpu")}
        target = comfy.supported_models_base.ClipTarget(*makers)
        return comfy.sd.CLIP(target, folder_paths.get_folder_paths("embeddings"), model_options=options)


def _config(checkpoint: Checkpoint, encoder: Encoder) -> dict[str, Any]:
    return CLIPTextConfig(**getattr(checkpoint.architecture, encoder.network)).to_dict()


def _tokenizer(checkpoint: Checkpoint, encoder: Encoder, pad: int, folder: Path, **options: Any) -> Any:
    config = _config(checkpoint, encoder)
    sizes = {"max_length": config["max_position_embeddings"], "embedding_size": config["hidden_size"]}
    return comfy.sd1_clip.SDTokenizer(str(folder), embedding_key=encoder.key, pad_token=pad, **sizes, **options)


def _encoder(checkpoint: Checkpoint, encoder: Encoder, pad: int, **options: Any) -> Any:
    family, tokenizer, config = checkpoint.architecture.family, checkpoint.tokenizer, _config(checkpoint, encoder)
    weights = under(checkpoint.weights, f"{encoder.network}.")
    projection = weights.pop(PROJECTION, LazyTensor.of(torch.eye(config["hidden_size"])))
    if family == SD2:  # the host counts clip skip from a last layer that SD 2.x never uses
        weights, config["num_hidden_layers"] = with_idle_layer(weights), config["num_hidden_layers"] + 1
    model = comfy.sd1_clip.SDClipModel(
        textmodel_json_config=config | {"eos_token_id": tokenizer.eos_token_id},
        max_length=config["max_position_embeddings"],
        special_tokens={"start": tokenizer.bos_token_id, "end": tokenizer.eos_token_id, "pad": pad},
        return_projected_pooled=family != SD1,
        layer_norm_hidden_state=family != SDXL,
        **options,
    )
    if family != SD1:
        model.layer, model.layer_idx = "hidden", -2
        model.options_default = (model.layer, model.layer_idx, True)
    table = model.operations.Embedding(*weights["embeddings.token_embedding.weight"].shape)
    model.transformer.set_input_embeddings(table)  # the host fixes its size
    fill(model.transformer.text_model, weights, torch.float32)
    model.transformer.text_projection = model.operations.Linear(*projection.shape[::-1], bias=False)
    fill(model.transformer.text_projection, {"weight": projection}, torch.float32)
    return model.requires_grad_(False)
