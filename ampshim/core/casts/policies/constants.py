"""Numbers that 16 bits cannot hold: a mask's, which overflow, and an eps, which vanishes."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from ....patching import Args
from ...base.compat import NARROW
from ...base.messages import warn_once
from ...base.state import Region, current, thread
from .common import Call, caster

FP16_MAX = 65504.0
# This is the least positive fp16 number. Half of it, and anything less, rounds to zero.
FP16_LEAST = 2.0**-24
_HALF = torch.float16


def largest(dtype: torch.dtype) -> float:
    return FP16_MAX if dtype is _HALF else torch.finfo(dtype).max


def mask_threshold(dtype: torch.dtype) -> float:
    """A larger number is taken for a mask. In fp16 there is a margin, since a sum with less may well be finite."""
    return 1.5 * FP16_MAX if dtype is _HALF else largest(dtype)


def mask_value(dtype: torch.dtype) -> float:
    """The size of a mask's stand-in. It leaves room for the score that is added to it."""
    return 0.75 * 2.0**16 if dtype is _HALF else 0.75 * 2.0**128


def fit_mask(mask: Any, dtype: torch.dtype, sign: int = 1) -> Any:
    """Make a wide tensor's mask entries fit a 16-bit dtype, so that a row that is masked whole stays finite.

    Only entries that lower a sum are fitted, or with a `sign` of -1 a difference. An overflow of real values has both
    signs, and so is still seen. Anything but a wide, dense tensor is returned as it is.
    """
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.float32, torch.float64) or dtype not in NARROW:
        return mask
    if mask.layout is not torch.strided or getattr(mask, "is_nested", False):
        return mask
    depth = mask.detach() if sign > 0 else -mask.detach()
    return mask.masked_fill((depth < -mask_threshold(dtype)) & (depth > -math.inf), -sign * mask_value(dtype))


def with_fitted_mask(args: Args, place: int, dtype: torch.dtype) -> Args:
    return [fit_mask(arg, dtype) if index == place else arg for index, arg in enumerate(args)]


def vanishes(value: object, dtype: torch.dtype) -> bool:
    return dtype is _HALF and isinstance(value, float) and 0 < abs(value) <= FP16_LEAST / 2


def rounds_to_one(value: object, dtype: torch.dtype) -> bool:
    """Whether this is a bound such as `1 - 1e-4`, which keeps values away from 1 in fp32 and not in this dtype."""
    if dtype not in NARROW or not isinstance(value, float):
        return False
    half_step, excess = 2.0**-11 if dtype is _HALF else 2.0**-8, abs(value) - 1
    return -half_step / 2 <= excess < -(2.0**-25) or 2.0**-24 < excess <= half_step


def may_widen(call: Call) -> bool:
    """Whether the call may give fp32 for 16 bits. Elsewhere that would change the bits of a run under apex."""
    return not call.written and (thread.region is Region.FP32 or bool(current.level.autocast))


def widen_or_tell(call: Call) -> Any:
    """Run a call whose eps 16 bits would lose."""
    if may_widen(call):
        return call.run(caster(torch.float32))
    tell_of_lost_eps()
    return call.run()


def tell_of_lost_eps() -> None:
    frame = sys._getframe()
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("ampshim."):
        frame = frame.f_back
    # amp.initialize has named an optimizer's eps already.
    if str(frame.f_globals.get("__name__")).startswith("torch.optim."):
        return
    warn_once(
        f"The eps at {frame.f_code.co_filename}:{frame.f_lineno} is too small for its 16-bit tensor and rounds away, "
        "so a division or a logarithm that it protects can give inf or NaN. Call .float() on the tensor first, or "
        "use a larger eps."
    )


# With this mark, torch.compile calls the function while it traces, where a warning would break the graph.
vars(tell_of_lost_eps)["_dynamo_marked_constant"] = True
