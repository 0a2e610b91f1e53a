"""One 16-bit copy of a weight per backward pass, however often the weight is used.

Autograd keeps every cast until backward, so a decoder that runs one cell 800 times would keep 800 copies.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Parameter

from ..base.compat import is_capturing

# An entry holds its weight, so that the id stays unique.
_casts: dict[int, tuple[Tensor, int, Tensor]] = {}
_HALF = torch.float16
clear = _casts.clear


def is_usable() -> bool:
    return torch.is_grad_enabled() and not is_capturing()


def cast_cached(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return cast_weight(tensor, dtype) if type(tensor) is Parameter and is_usable() else convert(tensor, dtype)


def cast_weight(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`cast_cached`, for a caller that has already seen to its conditions."""
    key, version = id(tensor), tensor._version
    if key in _casts:
        _, seen, copy = _casts[key]
        alike = copy.shape == tensor.shape and copy.device == tensor.device and copy.dtype is dtype
        if seen == version and alike and copy.requires_grad == tensor.requires_grad:
            # A write through `.data` leaves no trace, so the copy saves memory but is filled afresh.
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
