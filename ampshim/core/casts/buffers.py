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
    if dtype in NARROW:
        _warn_of_ties(models, dtype)
    names = [
        repr(name)
        for model in (models if dtype is torch.float16 else ())
        for path, module in model.named_modules()
        if not (isinstance(module, _BatchNorm) and stays(module))
        for name, buffer in module.named_buffers(path, recurse=False)
        if _is_ruined(name, buffer)
    ]
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warn_once(
            f"fp16 cannot hold the values of the buffer {', '.join(names[:3])}{more}: some become 0 or infinite. "
            "Use opt_level='O1' or ampshim.install(dtype='bfloat16'), or set the buffer again after amp.initialize."
        )


def _warn_of_ties(models: Sequence[torch.nn.Module], dtype: object) -> None:
    first_at: dict[object, tuple[str, Tensor]] = {}
    for name, param in [pair for model in models for pair in model.named_parameters()]:
        is_plain = type(param) is torch.nn.Parameter and param.layout is torch.strided
        if is_plain and param.dtype in FLOATS and param.dtype is not dtype and param.numel() and param.data_ptr():
            other, first = first_at.setdefault((param.device, param.data_ptr()), (name, param))
            if first is not param:
                return warn_once(
                    f"the weights {other!r} and {name!r} share their memory, and the cast to 16 bits parts them. Tie "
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
