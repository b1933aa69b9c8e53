"""Damaged files and odd text: each reader gives a result or a CCEError, and nothing else."""

import io
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save

from cce_engine import CCEError, inspect
from cce_engine.api.sweeps.plan_file import read_plan
from cce_engine.core.concepts import Concept
from cce_engine.files.embeddings import load_embedding
from cce_engine.files.pictures import load_picture
from cce_engine.files.prompt_lists import read_prompt_list
from cce_engine.weights.erasures import read_erasure

EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 6),
        st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b",", b"-1", b"[", b"{}", b"9" * 30]),
    ),
    max_size=4,
)
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 64]), max_size=3)
LAYER = "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k"
KEYS = st.sampled_from(
    [
        *(
            "clip_l",
            "clip_g",
            "<x>",
            "emb_params",
            "string_to_param.*",
            "embed",
            "v_pred",
            f"{LAYER}.weight",
            "conv_in.weight",
        ),
        *(f"unet.{LAYER}.{part}" for part in ("lora_A.weight", "lora_B.weight", "alpha")),
        *(
            f"cond_stage_model.model.{key}"
            for key in ("text_projection", "transformer.resblocks.0.attn.in_proj_weight")
        ),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "lab", "uce", "seven", "np", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "token", "unet", "tokens"]), inner)
    ),
    max_leaves=4,
)
often = settings(max_examples=150)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


def damaged(path, data, edits):
    for where, length, replacement in edits:
        start = int(where * len(data))
        data = data[:start] + replacement + data[start + length :]
    path.write_bytes(data)
    return path


@often
@given(EDITS)
def test_prompt_lists(path, edits):
    with suppress(CCEError):
        listed = read_prompt_list(damaged(path, b'Title\nprompt,seed\n"a, b",1\nc,"2,000"\n', edits))
        assert len(listed.prompts) == len(listed.seeds) > 0


@often
@given(EDITS)
def test_plans(path, edits):
    plan = b'model="lab"\ncount=20\nmethods=["np",{name="x",method="ac",steps=4}]\n'
    plan += b'concepts=[{name="two",published={base=1,x=[1,2]}}]'
    with suppress(CCEError):
        assert read_plan(damaged(path, plan, edits)).cells


@often
@given(EDITS, st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP"]))
def test_pictures(path, edits, kind):
    Image.linear_gradient("L").resize((9, 7)).convert("RGB").save(buffer := io.BytesIO(), kind)
    with suppress(CCEError):
        assert load_picture(damaged(path, buffer.getvalue(), edits), 8).shape == (3, 8, 8)


@often
@given(EDITS, st.booleans())
def test_damaged_embeddings(path, edits, pickled):
    tensors, header = (
        {"<x>": torch.ones(1, 4)},
        {"cce_format": "embedding", "format_version": "1", "concept": '{"name":"x"}'},
    )
    torch.save(tensors, buffer := io.BytesIO())
    with suppress(CCEError):
        assert (
            load_embedding(damaged(path, buffer.getvalue() if pickled else save(tensors, header), edits)).vectors.ndim
            == 2
        )


@often
@given(
    st.dictionaries(KEYS, SHAPES, max_size=3),
    st.dictionaries(st.sampled_from(["word", "model_fingerprint", "settings", "format_version"]), VALUES, max_size=2),
)
def test_odd_tensors_and_headers(path, checkpoint, shapes, header):
    header = {"cce_format": "x", "format_version": "1"} | {key: json.dumps(value) for key, value in header.items()}
    path.write_bytes(save({key: torch.ones(shape) for key, shape in shapes.items()}, header))
    with suppress(CCEError):
        assert inspect(path)["type"]
    with suppress(CCEError):
        assert read_erasure(path, checkpoint).summary()


@often
@given(st.text(max_size=40), st.text(max_size=200))
def test_concepts_and_captions(base, name, caption):
    with suppress(CCEError):
        prompt = Concept(name).template_from(caption).replace("{}", "<x>")
        assert (base.text.ids([prompt], "<x>", 2) == len(base.text.table) + 1).any()
