"""Loading checkpoints onto a device, in a precision that leaves them what they are."""

import copy
import logging
import math
from typing import Any

import torch
from torch import nn

from ..core.choices import MAX_RESOLUTION
from ..core.errors import CCEError, require_range
from ..core.progress import Progress, Update, silent
from ..files.tensors import LazyTensor
from ..runtime.devices import is_mps, keep_freed_blocks, layout_on, pick_device, release_memory
from ..runtime.parking import PASS_ROOM, Parking
from ..runtime.precision import dtype_name, dtypes_to_try, survives_rounding
from ..runtime.stored_layers import placed
from ..weights.architecture import weight_name
from ..weights.checkpoint import Checkpoint, unet_edits
from ..weights.families import FLUX, SD1, SD2, SDXL, Family
from ..weights.fingerprint import fingerprint_of, tensor_digest
from .backbone import Backbone, PassCounter
from .flux import Flux
from .sdxl import StableDiffusionXL
from .soundness import fault_in
from .stable_diffusion import StableDiffusion

BACKBONES: dict[Family, type[Backbone]] = {
    SD1: StableDiffusion,
    SD2: StableDiffusion,
    SDXL: StableDiffusionXL,
    FLUX: Flux,
}
log = logging.getLogger("cce")


def checked_resolution(checkpoint: Checkpoint, resolution: int | None) -> int:
    if resolution is None:
        return checkpoint.architecture.resolution
    factor = checkpoint.architecture.resolution_step
    require_range("The resolution", resolution, 2 * factor, MAX_RESOLUTION)
    if resolution % factor:
        raise CCEError(f"The resolution must be a multiple of {factor}, not {resolution}.")
    return resolution


class Loader:
    """Backbones from one loader have one precision, and share the weights that they have in common."""

    def __init__(
        self, device: str = "auto", dtype: str = "auto", resolution: int | None = None, progress: Progress = silent
    ) -> None:
        keep_freed_blocks()
        self._device = pick_device(device)
        self._dtypes = dtypes_to_try(dtype, self._device)
        self._resolution = resolution
        self._progress = progress
        self._counter, self._parking = PassCounter(), Parking(self._device)
        self._loaded: dict[LazyTensor, nn.Parameter] = {}

    def load(self, checkpoint: Checkpoint, base: Checkpoint | None = None) -> Backbone:
        """If `checkpoint` is an edit of `base`, load it first: its edit may call for a finer precision."""
        while len(self._dtypes) > 1 and "unet" not in checkpoint.live:
            dtype = self._dtypes[0]
            if base and not survives_rounding(unet_edits(base, checkpoint), dtype):
                self._raise_precision("Rounding would change the erasure")
            elif fault := fault_in(backbone := self._build(checkpoint)):
                del backbone
                self._raise_precision(fault)
            else:
                return backbone
        return self._build(checkpoint)

    def _raise_precision(self, reason: str) -> None:
        given_up = self._dtypes.pop(0)
        log.warning("%s in %s, so it runs in %s.", reason, dtype_name(given_up), dtype_name(self._dtypes[0]))
        self._loaded.clear()
        release_memory()

    def _build(self, checkpoint: Checkpoint) -> Backbone:
        resolution, dtype = checked_resolution(checkpoint, self._resolution), self._dtypes[0]
        # The text encoder carries the gradient's last stretch and costs little; the VAE can overflow in fp16.
        dtypes = {"unet": dtype, "vae": torch.float32 if dtype == torch.float16 else dtype}
        stored, networks = checkpoint.stored_weights, checkpoint.architecture.networks
        large = {lazy: None for name, lazy in stored.items() if checkpoint.architecture.stays_as_stored(name)}
        wanted = {lazy: dtypes.get(name.split(".")[0], torch.float32) for name, lazy in stored.items()}
        self._load({lazy: own for lazy, own in wanted.items() if lazy not in large})
        self._load_as_stored([lazy for lazy in large if lazy not in self._loaded], dtype)
        built = {
            name: assembled(checkpoint, name, self._loaded, self._device)
            for name in networks
            if name not in checkpoint.live
        }
        kind = BACKBONES[checkpoint.architecture.family]
        kind.prepare(built, self._device, dtype)
        self._parking.add(*built.values())
        unet, *text_encoders, vae = (built[name] if name in built else checkpoint.live[name] for name in networks)
        if checkpoint.architecture.family == SDXL and vae.dtype == torch.float16 and vae.config.force_upcast:
            vae = copy.deepcopy(vae).float()  # diffusers casts the user's own, at every picture
        if "unet" not in built:
            dtype = next(unet.parameters()).dtype
        return kind(
            checkpoint=checkpoint,
            denoiser=unet,
            vae=vae,
            **kind.parts(checkpoint, text_encoders, resolution, self._device),
            device=self._device,
            dtype=dtype,
            resolution=resolution,
            fingerprint=fingerprint_of(checkpoint),
            vae_fingerprint=fingerprint_of(checkpoint, of_vae=True),
            counter=self._counter,
            parking=self._parking,
        )

    def _load(self, dtypes: dict[LazyTensor, torch.dtype]) -> None:
        shared = [self._loaded[lazy] for lazy in dtypes if lazy in self._loaded]
        new = {lazy: dtype for lazy, dtype in dtypes.items() if lazy not in self._loaded}
        size = sum(math.prod(lazy.shape) * dtype.itemsize for lazy, dtype in new.items())
        self._parking.make_room(shared, size + PASS_ROOM)
        for done, (lazy, dtype) in enumerate(new.items(), 1):
            self._loaded[lazy] = self._read(lazy, dtype)
            self._progress(Update("Loading the model", done, len(new)))

    def _load_as_stored(self, new: list[LazyTensor], dtype: torch.dtype) -> None:
        """Or in `dtype`, where that is smaller or the values have to be computed."""
        for done, lazy in enumerate(new, 1):
            values, scale = lazy.stored() if lazy.stored else (lazy.read().to(dtype, copy=True), 1)
            if values.itemsize > dtype.itemsize or (values.itemsize == 1 and is_mps(self._device)):  # it has no fp8
                values = values.to(dtype)
            self._loaded[lazy] = placed(values, scale, self._device)
            self._progress(Update("Loading the model's large layers", done, len(new)))

    def _read(self, lazy: LazyTensor, dtype: torch.dtype) -> nn.Parameter:
        tensor = lazy.read()
        tensor_digest(lazy, tensor)  # while it is at hand
        # A host's inference tensors cannot be saved for a backward pass, but copies of them can.
        layout = layout_on(self._device) if tensor.ndim == 4 else torch.contiguous_format
        weight = tensor.to(self._device, dtype, copy=True, memory_format=layout)
        return nn.Parameter(weight, requires_grad=False)


def assembled(
    checkpoint: Checkpoint, network: str, weights: dict[LazyTensor, nn.Parameter], device: torch.device
) -> Any:
    """One of the checkpoint's networks, around weights that have been read."""
    module = checkpoint.architecture.skeleton(network)
    for path, layer in module.named_modules():
        for key, _ in list(layer.named_parameters(recurse=False)):
            name = weight_name(network, f"{path}.{key}".lstrip("."))
            setattr(layer, key, weights[checkpoint.weights[name]])
        if hasattr(layer, "position_ids"):
            layer.position_ids = torch.arange(layer.position_ids.shape[1], device=device)[None]
    return module.eval()
