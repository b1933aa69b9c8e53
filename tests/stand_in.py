"""A stand-in accelerator: the device "standin" has the rules of CUDA and MPS, and keeps its values in main memory.

It refuses mixed devices, CPU generators and float64, notes each wait for the device, and counts its memory. Importing
it changes torch for good, through private interfaces, so it needs a process of its own. It cannot see a real kernel's
faults, nor branches on `device.type == "cuda"`.
"""

import sys
import traceback
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from cce_engine.runtime import devices

aten = torch.ops.aten
COPIES = {aten.copy_, aten._to_copy}
INDEX = aten.index.Tensor
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}
PLACED = (torch.Tensor, torch.Generator)
FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step")
HOLLOW_VALUE = 2  # what a hollow card says that any element is: a valid index, length and count of updates


class Card(_DummyBackendModule):
    """What torch offers as `torch.standin`."""

    def __init__(self):
        self.size, self.is_hollow, self.is_mps = 80 * 10**9, False, False
        self.used = self.peak = 0
        self.waits = []  # where in the engine each was
        self._storages = {}

    def count(self, tensor):
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._storages:
            self._storages[key] = weakref.ref(storage, lambda _: self._free(key)), storage.nbytes()
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)

    def _free(self, key):
        self.used -= self._storages.pop(key)[1]

    def wait(self):
        files = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        self.waits.append(next((f"{Path(file).name}:{line}" for file, line in files if "cce_engine" in file), ""))

    def mem_get_info(self, device=None):
        return self.size - self.used, self.size

    def memory_allocated(self, device=None):
        return self.used

    memory_reserved = memory_allocated

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def device(self, device):
        return nullcontext()


CARD = Card()
_setup_privateuseone_for_python_backend("standin", CARD)
DEVICE = torch.device("standin", 0)
devices.CARDS.add(DEVICE.type)


@contextmanager
def card_of(size, is_hollow=False, is_mps=False):
    """A card with `size` bytes free. A hollow one keeps its tensors on the meta device."""
    limit = CARD.used + size
    CARD.peak = CARD.used
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(CARD, size=limit, is_hollow=is_hollow, is_mps=is_mps))
        if is_mps:
            reports = {"recommended_max_memory": lambda: limit, "current_allocated_memory": CARD.memory_allocated}
            stack.enter_context(patch.multiple(torch.mps, **reports))
            stack.enter_context(patch.multiple(devices, CARDS=set(), is_mps=lambda device: device == DEVICE))
        yield CARD


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.held = values
        CARD.count(values)
        return tensor

    def __repr__(self):
        return f"OnCard({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return dispatch(operator, arguments, options or {})


@cache
def _kind(operator):
    if operator.overloadpacket in COPIES:
        return "copy"
    if operator.overloadpacket in READING:
        return "read"
    if torch.Tag.inplace_view in operator.tags:
        return "view in place"
    if operator.is_view or operator is aten._unsafe_view.default:
        return "view"
    return "write" if operator._schema.is_mutable else "compute"


def dispatch(operator, arguments, options):
    kind, others = _kind(operator), []  # others are the tensors and generators that are not on the card
    held = _unwrapped(arguments, others)
    held_options = {name: _unwrapped(value, others) for name, value in options.items()}
    if kind == "copy":
        return _copy(operator, arguments, options, held)
    if others:
        _check_mixed(operator, arguments, others)
    if kind == "read" or (operator is INDEX and any(map(_is_mask, arguments[1]))):
        CARD.wait()
        if CARD.is_hollow and operator is aten._local_scalar_dense.default:
            return torch.full((), HOLLOW_VALUE, dtype=held[0].dtype).item()
    if options.get("device") is not None:
        if options["device"].type != DEVICE.type:  # such as zeros_like(x, device="cpu")
            return operator(*held, **held_options)
        held_options["device"] = _store()
    if CARD.is_hollow and kind == "write":
        return arguments[0] if operator._schema.returns else None
    is_remembered = CARD.is_hollow and kind == "compute"
    result = _remembered(operator, held, held_options) if is_remembered else operator(*held, **held_options)
    if kind == "view in place":
        return return_and_correct_aliasing(operator, arguments, options, _wrapped(result))
    return arguments[0] if kind == "write" and result is held[0] else _wrapped(result)


def _store():
    return torch.device("meta" if CARD.is_hollow else "cpu")


def _unwrapped(value, others):
    if type(value) is OnCard:
        return value.held
    if type(value) in (list, tuple):
        return [_unwrapped(each, others) for each in value]
    if isinstance(value, PLACED):
        others.append(value)
    return value


def _wrapped(value):
    if type(value) in (list, tuple):
        return type(value)(map(_wrapped, value))
    return OnCard(value) if isinstance(value, torch.Tensor) else value


def _is_mask(index):
    """The result's shape then depends on values."""
    return index is not None and index.dtype == torch.bool


def _check_mixed(operator, arguments, others):
    """CUDA takes a CPU's scalars, and its indices by way of a copy."""
    indices = arguments[1] if operator.overloadpacket in INDEXING and type(arguments[0]) is OnCard else ()
    for other in others:
        if isinstance(other, torch.Generator):
            raise RuntimeError(f"Expected a generator of the device, but {operator} got the CPU's.")
        if any(other is index for index in indices):
            CARD.wait()
        elif other.ndim or (operator._schema.is_mutable and other is arguments[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device in {operator}.")


def _copy(operator, arguments, options, held):
    is_in_place = operator.overloadpacket is aten.copy_
    source = arguments[1] if is_in_place else arguments[0]
    target = arguments[0].device if is_in_place else options.get("device") or source.device
    is_from_card, is_to_card = type(source) is OnCard, target.type == DEVICE.type
    if not is_to_card or not (is_from_card or options.get("non_blocking") or any(arguments[2:])):
        CARD.wait()
    if CARD.is_hollow and not is_to_card:
        filled = torch.full((), HOLLOW_VALUE, dtype=options.get("dtype") or source.dtype).expand(source.shape)
        return arguments[0].copy_(filled) if is_in_place else filled
    if is_in_place:
        operator(*held)
        return arguments[0]
    copy = operator(*held, **options | {"device": _store() if is_to_card else target})
    return OnCard(copy) if is_to_card else copy


_LAYOUTS = {}


def _remembered(operator, arguments, options):
    """Most of the meta device's operators are slow Python, and a network repeats few shapes."""
    key = operator, _layout(arguments), _layout(list(options.items()))
    if key not in _LAYOUTS:
        _LAYOUTS[key] = operator(*arguments, **options)
    return _empty_like(_LAYOUTS[key])


def _layout(value):
    if type(value) in (list, tuple):
        return tuple(map(_layout, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)


def _empty_like(value):
    if type(value) in (list, tuple):
        return type(value)(map(_empty_like, value))
    return None if value is None else torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _set_data(tensor, data):
    """Assigning to `.data` moves a tensor between real devices. Here its Python class has to follow."""
    if OnCard not in (type(tensor), type(data)):
        return torch._C.TensorBase.data.__set__(tensor, data)
    if type(tensor) is type(data):
        tensor.held = data.held
        return None
    moved = torch.nn.Parameter(data, tensor.requires_grad)
    tensor.__class__, tensor.__dict__, moved.__dict__ = type(moved), moved.__dict__, tensor.__dict__
    return torch._C._swap_tensor_impl(tensor, moved)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """A fused kernel, as on CUDA. Left to itself, torch builds and keeps the matrix here, as it does on MPS."""
    if type(query) is not OnCard or CARD.is_mps:
        return _plain_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _register_factory(name):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    _LIBRARY.impl(name, lambda *arguments, **options: dispatch(operator, arguments, options), "PrivateUse1")


def _copy_from(source, target, non_blocking=False):
    return dispatch(aten.copy_.default, (target, source, non_blocking), {})


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_copy_from", _copy_from, "PrivateUse1")
for _name in FACTORIES:
    _register_factory(_name)
_plain_attention, F.scaled_dot_product_attention = F.scaled_dot_product_attention, _attention
torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)
