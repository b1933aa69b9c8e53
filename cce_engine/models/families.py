"""Telling a model's family from the names and shapes of its weights."""

from ..errors import CCEError
from ..tensor_files import Weights

SD1 = "Stable Diffusion 1.x"
FAMILY_BY_NAME = {
    "double_blocks": "Flux",
    "single_transformer_blocks": "Flux",
    "joint_blocks": "Stable Diffusion 3",
    "attn.add_k_proj": "Stable Diffusion 3 or Flux",
    "label_emb.0.0": "SDXL",
    "add_embedding": "SDXL",
    "lora_te2_": "SDXL",
}
FAMILY_BY_TEXT_WIDTH = {768: SD1, 1024: "Stable Diffusion 2.x", 1280: "SDXL", 2048: "SDXL"}
FAMILY_BY_INPUT_CHANNELS = {9: "an inpainting model", 8: "InstructPix2Pix", 7: "an upscaler", 5: "a depth model"}
TEXT_INPUTS = ("attn2.to_k.weight", "attn2.to_v.weight", "attn2_to_k.lora_down.weight", "attn2.to_k.lora_A.weight")


def family_of(tensors: Weights) -> str | None:
    """None when the tensors do not tell, as with a small model or a patch that leaves cross-attention alone."""
    for name, tensor in tensors.items():
        is_input = name.endswith("input_blocks.0.0.weight") or name in ("conv_in.weight", "unet.conv_in.weight")
        if is_input and len(tensor.shape) == 4 and tensor.shape[1] in FAMILY_BY_INPUT_CHANNELS:
            return FAMILY_BY_INPUT_CHANNELS[tensor.shape[1]]
    for sign, family in FAMILY_BY_NAME.items():
        if any(sign in name for name in tensors):
            return family
    widths = (tensor.shape[-1] for name, tensor in tensors.items() if name.endswith(TEXT_INPUTS) and tensor.shape)
    return FAMILY_BY_TEXT_WIDTH.get(next(widths, 0))


def unsupported(name: str, family: str) -> CCEError:
    return CCEError(f"{name} is for another model family, {family}. CCE supports {SD1} only.")


def require_supported(name: str, tensors: Weights) -> None:
    if (family := family_of(tensors)) not in (None, SD1):
        raise unsupported(name, str(family))
