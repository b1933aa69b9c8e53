"""The model families as data, and telling them apart by the names and shapes of their weights."""

from dataclasses import dataclass

from ..core.errors import CCEError
from ..files.tensors import Weights


@dataclass(frozen=True)
class Encoder:
    network: str  # its name in the engine, and in a diffusers folder
    key: str  # what the hosts and embedding files call it
    stored: str  # the prefix of its weights in a single file
    is_open_clip: bool = False  # stored under OpenCLIP's names; uses exact GELU and pads with token 0


@dataclass(frozen=True)
class Sampling:
    """How a model is meant to be sampled."""

    guidance: float = 7.5  # the usual scale
    takes_guidance: bool = True
    solver: str | None = None  # its only one
    steps: int | None = None  # if it was trained for a number of them


@dataclass(frozen=True)
class Family:
    name: str
    encoders: tuple[Encoder, ...]
    sample_size: int  # the latent's side
    head_width: int | None  # None: eight heads at every level
    latent_scale: float = 0.18215
    denoiser: str = "unet"  # its name in a diffusers folder
    is_distilled: bool = False  # one pass gives the guided prediction, so there is no negative prompt


SD1 = Family(
    "Stable Diffusion 1.x", (Encoder("text_encoder", "clip_l", "cond_stage_model.transformer.text_model."),), 64, None
)
SD2 = Family("Stable Diffusion 2.x", (Encoder("text_encoder", "clip_h", "cond_stage_model.model.", True),), 64, 64)
SDXL = Family(
    "SDXL",
    (
        Encoder("text_encoder", "clip_l", "conditioner.embedders.0.transformer.text_model."),
        Encoder("text_encoder_2", "clip_g", "conditioner.embedders.1.model.", True),
    ),
    128,
    64,
    0.13025,
)
FLUX = Family(
    "FLUX.1",
    (Encoder("text_encoder", "clip_l", ""), Encoder("text_encoder_2", "t5xxl", "")),
    sample_size=128,
    head_width=128,
    latent_scale=0.3611,
    denoiser="transformer",
    is_distilled=True,
)
SUPPORTED = (SD1.name, SD2.name, SDXL.name, FLUX.name)
SINGLE_FILE_FLUX, SD3_OR_FLUX = "Flux, in a single file", "Stable Diffusion 3 or Flux"
FAMILY_BY_NAME = {
    "double_blocks": SINGLE_FILE_FLUX,
    "single_blocks": SINGLE_FILE_FLUX,
    "single_transformer_blocks": FLUX.name,
    "joint_blocks": "Stable Diffusion 3",
    "attn.add_k_proj": SD3_OR_FLUX,
    "context_embedder": SD3_OR_FLUX,
    "edm_mean": "Playground 2.5",
    "edm_vpred": "CosXL",
    "noise_augmentor": "Stable unCLIP",
    "class_embedding": "Stable unCLIP or an upscaler",
    "time_stack": "Stable Video Diffusion",
    "lora_te2_": SDXL.name,
}
FAMILY_BY_TEXT_WIDTH = {768: SD1.name, 1024: SD2.name, 1280: "the SDXL refiner", 2048: SDXL.name, 4864: FLUX.name}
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
    has_sizes = any("label_emb.0.0" in name or "add_embedding" in name for name in tensors)
    return FAMILY_BY_TEXT_WIDTH.get(next(widths, 0), SDXL.name if has_sizes else None)


def unsupported(name: str, family: str) -> CCEError:
    if family == SINGLE_FILE_FLUX:
        return CCEError(
            f"{name} holds Flux weights under their single-file names, but CCE reads only diffusers' names. Give a "
            "diffusers folder, a Hub id or an erasure in that form; or in ComfyUI, load this with a stock loader."
        )
    return CCEError(f"{name} is for another model family, {family}. CCE supports {', '.join(SUPPORTED)}.")


def require_supported(name: str, tensors: Weights) -> None:
    if (family := family_of(tensors)) not in (None, *SUPPORTED):
        raise unsupported(name, str(family))


def require_family(name: str, tensors: Weights, wanted: Family) -> None:
    if wanted == FLUX and family_of(tensors) == SD3_OR_FLUX:  # their shapes tell them apart
        return
    require_supported(name, tensors)
    if (family := family_of(tensors)) not in (None, wanted.name):
        raise CCEError(f"{name} is for another model family, {family}, but the model is {wanted.name}.")


def require_unet(family: Family, what: str) -> None:
    """For what is written for Stable Diffusion's networks alone."""
    if family.denoiser != "unet":
        raise CCEError(f"{what} works with Stable Diffusion's UNets only, and not with {family.name}.")
