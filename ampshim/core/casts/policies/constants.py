"""Numbers that 16 bits cannot hold: a mask's, which overflow, and an eps, which vanishes."""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import Any, Iterator

import torch
from torch import Tensor

from ....patching import Args
from ...base.compat import NARROW, in_backward, is_compiling, is_traced_by_dynamo
from ...base.containers import is_strided
from ...base.messages import warn_once
from ...base.state import Region, autograd_threads, current, thread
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

    Only entries that lower a sum are fitted, or with a `sign` of -1 a difference. Anything but a wide, dense tensor is
    returned as it is, and so is anything in a backward pass, where a large number is a scaled gradient.
    """
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.float32, torch.float64) or dtype not in NARROW:
        return mask
    if not is_strided(mask):
        return mask
    if not is_compiling() and (in_backward() or autograd_threads.passes) and not torch.is_grad_enabled():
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


def widens_results() -> bool:
    """Whether a call may compute in fp32 for 16 bits. Elsewhere that would change the bits of a run under apex."""
    return thread.region is Region.FP32 or bool(current.level.autocast)


def may_widen(call: Call) -> bool:
    return not call.written and widens_results()


def widen_or_tell(call: Call) -> Any:
    """Run a call whose eps 16 bits would lose."""
    if may_widen(call):
        return call.run(caster(torch.float32))
    tell_of_lost_eps()
    return call.run()


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The module and the frame of each caller outside ampshim, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith("ampshim."):
            yield name, frame
        frame = frame.f_back


def is_called_by(module: str) -> bool:
    """Dynamo cannot see the callers. It does not trace into torch's functions, so there the caller is the script."""
    return not is_traced_by_dynamo() and next(_callers())[0] == module


def tell_of_lost_eps() -> None:
    callers = [(name, f"{frame.f_code.co_filename}:{frame.f_lineno}") for name, frame in _callers()]
    # amp.initialize has named an optimizer's eps already.
    if callers[0][0].startswith("torch.optim."):
        return
    place = next((place for name, place in callers if not name.startswith("torch.")), callers[0][1])
    warn_once(
        f"The eps {'in compiled code' if is_compiling() else f'at {place}'} is too small for 16 bits and rounds away, "
        "so a division or a logarithm that it protects can give inf or NaN. Call .float() on the tensor first, or "
        "use a larger eps."
    )


# With this mark, torch.compile calls the function while it traces, where a warning would break the graph.
vars(tell_of_lost_eps)["_dynamo_marked_constant"] = True
