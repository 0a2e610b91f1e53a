"""Naming what the cast of a model is about to ruin: buffers that fp16 cannot hold, and ties between weights."""

from __future__ import annotations

import math
import re
from typing import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ..base.compat import FLOATS, NARROW, widen
from ..base.messages import warn_once

# fp16 rounds a magnitude from the first of these on to infinity, and one up to the second to zero.
_TOO_LARGE, _TOO_SMALL = 65520.0, 2.0**-25
_DIVISOR = re.compile(r"(var|std|sigma|eps)[^.]*$")


def warn_of_ruined(models: Sequence[torch.nn.Module], dtype: object, stays: Callable[[_BatchNorm], object]) -> None:
    """`stays` says whether a batch norm keeps fp32."""
    modules = [
        (path, module)
        for model in (models if dtype in NARROW else ())
        for path, module in model.named_modules()
        if not (isinstance(module, _BatchNorm) and stays(module))
    ]
    _warn_of_ties([pair for path, module in modules for pair in module.named_parameters(path, recurse=False)], dtype)
    names = [
        repr(name)
        for path, module in (modules if dtype is torch.float16 else ())
        for name, buffer in module.named_buffers(path, recurse=False)
        if _is_ruined(name, buffer)
    ]
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warn_once(
            f"fp16 cannot hold the values of the buffer {', '.join(names[:3])}{more}: some become 0 or infinite. "
            "Use opt_level='O1' or ampshim.install(dtype='bfloat16'), or set the buffer again after amp.initialize."
        )


def _warn_of_ties(named: Sequence[tuple[str, Tensor]], dtype: object) -> None:
    plain = [(name, each) for name, each in named if type(each) is torch.nn.Parameter and each.layout is torch.strided]
    cast = [(name, each) for name, each in plain if each.dtype in FLOATS - {dtype} and each.numel() and each.data_ptr()]
    cast.sort(key=lambda pair: (str(pair[1].device), pair[1].data_ptr()))
    for (name, first), (other, second) in zip(cast, cast[1:]):
        # Another weight may lie in the gaps of one that is not contiguous.
        extent = first.element_size() * (first.numel() if first.is_contiguous() else 1)
        overlap = first.device == second.device and second.data_ptr() < first.data_ptr() + extent
        if overlap and first is not second and (first.requires_grad or second.requires_grad):
            return warn_once(
                f"the weights {name!r} and {other!r} share their memory, and the cast to 16 bits parts them. Tie "
                "them with `second.weight = first.weight`, and not through `.data`, or use opt_level='O1'."
            )


def _is_ruined(name: str, buffer: Tensor) -> bool:
    has_values = type(buffer) is Tensor and buffer.layout is torch.strided and buffer.device.type != "meta"
    if not has_values or getattr(buffer, "is_nested", False) or buffer.dtype not in FLOATS - {torch.float16}:
        return False
    values = widen(buffer.detach())
    values = values[(values != 0) & (values.abs() < math.inf)]
    if not values.numel():
        return False
    smallest, largest = float(values.abs().min()), float(values.abs().max())
    # An additive mask holds only zeros and a large negative number, and masks as well with minus infinity.
    if largest >= _TOO_LARGE:
        return float(values.max()) > -_TOO_LARGE
    # The tails of a window may vanish. That ruins a buffer only if nothing is left, or if code will divide by it.
    return largest <= _TOO_SMALL or (smallest <= _TOO_SMALL and _DIVISOR.search(name) is not None)
