"""One 16-bit copy of a weight per backward pass, however often the weight is used.

Autograd keeps every cast until backward, so a decoder that runs one layer 800 times would keep 800 copies. A write
through `.data` leaves no trace, so a shared copy saves memory alone: it is filled afresh at each use.
"""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.multiprocessing import reductions
from torch.nn import Parameter

from ..base.compat import TORCH, is_capturing
from ..base.state import current

_HALF, _FLOAT32, _PLAIN = torch.float16, torch.float32, (Tensor, Parameter)
# These are the apex engine's casts of parameters. An entry holds its weight, so that the id stays unique.
_casts: dict[int, tuple[Tensor, int, Tensor]] = {}
# By a weight's storage and its place there, this has its version and its copy's memory. Only graphs keep that alive.
_memory: weakref.WeakKeyDictionary[object, dict[object, tuple[object, Any]]] = weakref.WeakKeyDictionary()
# By a weight's id, these count its uses in this pass, and in the last pass that used it.
_uses: dict[int, int] = {}
_last_uses: dict[int, int] = {}
# Computed weights have new ids in each pass, so the counts are dropped when there are this many.
_MOST_COUNTED = 2**16


def clear() -> None:
    """End a pass."""
    _casts.clear()
    _memory.clear()
    if len(_last_uses) > _MOST_COUNTED:
        _last_uses.clear()
    _last_uses.update(_uses)
    _uses.clear()


def is_usable() -> bool:
    return torch.is_grad_enabled() and not is_capturing()


def is_weight(value: object) -> bool:
    """Whether this is a parameter, or a view of one such as `weight.t()`."""
    kind = type(value)
    return kind is Parameter or (kind is Tensor and type(value._base) is Parameter)  # type: ignore[attr-defined]


def may_repeat(weight: Tensor) -> bool:
    """Count a use. A weight that ran once in its last pass is spared the cost of sharing, until it runs twice."""
    key = id(weight if weight._base is None else weight._base)
    uses = _uses[key] = _uses.get(key, 0) + 1
    return uses != 1 or _last_uses.get(key) != 1


def cast_cached(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a weight in the way of the level's engine."""
    if type(weight) is Parameter and not current.level.autocast and is_usable():
        return cast_weight(weight, dtype)
    # Autograd does not keep a bias.
    return cast_shared(weight, dtype) if weight.dim() > 1 else convert(weight, dtype)


def cast_shared(value: Tensor, dtype: torch.dtype, weights: Sequence[Tensor] = ()) -> Tensor:
    """Cast a weight, or a `value` that was put together from the `weights` of one buffer."""
    weights = weights or (value,)
    if TORCH >= (2, 3) and is_usable() and type(value) in _PLAIN and may_repeat(weights[0]):
        return cast_into_shared_memory(value, dtype, weights)
    return convert(value, dtype)


def cast_into_shared_memory(value: Tensor, dtype: torch.dtype, weights: Sequence[Tensor]) -> Tensor:
    """`cast_shared`, for a caller that has already seen to its conditions.

    Each use gets a tensor and a node of its own, so the gradients of all uses are summed in fp32.
    """
    first = weights[0]
    is_ordinary = first.layout is torch.strided and not (first.is_nested or first.is_inference())
    # A dispatch mode may trace these ops, or expect to see the same ones again in a recomputation.
    if value.dtype is not _FLOAT32 or not is_ordinary or torch._C._len_torch_dispatch_stack():
        return convert(value, dtype)
    copies = _memory.setdefault(first.untyped_storage(), {})
    place = first.storage_offset(), value.shape, value.stride(), dtype
    version = [weight._version for weight in weights]
    seen, found = copies.get(place, (None, None))
    storage = torch.UntypedStorage._new_with_weak_ptr(found[0].cdata) if seen == version else None
    # A library that offloads saved tensors may have emptied the storage.
    if storage is not None and storage.nbytes():
        return value.new_empty(0, dtype=dtype).set_(storage, 0, value.shape, found[1]).copy_(value)
    copy = convert(value, dtype)
    copies[place] = version, (reductions.StorageWeakRef(copy.untyped_storage()), copy.stride())
    return copy


def cast_weight(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a parameter as apex does: all uses share one node, so their gradients are summed in 16 bits."""
    key, version = id(tensor), tensor._version
    if key in _casts:
        _, seen, copy = _casts[key]
        alike = copy.shape == tensor.shape and copy.device == tensor.device and copy.dtype is dtype
        if seen == version and alike and copy.requires_grad == tensor.requires_grad:
            copy.data.copy_(tensor.detach())
            return copy
    copy = tensor.half() if dtype is _HALF else tensor.to(dtype)
    _casts[key] = tensor, version, copy
    return copy


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the microsecond that `to` spends on its overloads."""
    if dtype is _HALF:
        return tensor.half()
    return tensor.float() if dtype is torch.float32 else tensor.to(dtype)
