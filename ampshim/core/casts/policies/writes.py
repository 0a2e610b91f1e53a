"""The policies of the ops that write a source or a constant into a tensor."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ....patching import Args, Kwargs
from ....rules import Rule
from ...base.compat import FLOATS, NARROW
from ...base.containers import float_dtypes
from . import constants
from .common import Call, Promote
from .constants import FP16_LEAST, FP16_MAX

_FLOAT32 = torch.float32


class Write(Promote):
    """Casts the source of an indexed write to the destination's dtype, and fits a constant to it."""

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        if kwargs or not args or not isinstance(args[0], Tensor):
            return True
        dtype = args[0].dtype
        for arg in args[1:]:
            if isinstance(arg, Tensor):
                if arg.dtype is not dtype and arg.dtype.is_floating_point:
                    return True
            elif isinstance(arg, (int, float)) and arg != 0 and not FP16_LEAST <= abs(arg) <= FP16_MAX:
                return True
        return False

    def apply(self, call: Call) -> Any:
        if _fit_constants(self.rule, call, to_first=True):
            constants.tell_of_lost_eps()
        if self.rule.mask_at is not None and isinstance(call.args[0], Tensor):
            call.args = constants.with_fitted_mask(call.args, self.rule.mask_at, call.args[0].dtype)
        return super().apply(call)

    def target(self, call: Call) -> torch.dtype | None:
        if call.written and not call.in_place:
            return super().target(call)
        destination: Tensor = call.args[0] if call.args else call.kwargs["input"]
        return destination.dtype if len(call.dtypes) > 1 and destination.dtype in FLOATS else None


class Fill(Promote):
    """Fits a constant to the call's dtype."""

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        # Most calls are in fp32. The first argument says so, unless it is a condition or a size.
        if not (args and isinstance(args[0], Tensor) and args[0].dtype is _FLOAT32) or kwargs.get("dtype"):
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if isinstance(arg, (int, float)):
                    size = abs(arg)
                    if size > FP16_MAX or 0 < size < FP16_LEAST or (0.99 < size < 1.01 and size != 1):
                        return True
        return self.rule.cpu_lacks or (self.rule.constant_may_be_tensor and super().may_act(args, kwargs))

    def apply(self, call: Call) -> Any:
        if self.rule.floors_norms and _loses_floor(call.args) and constants.is_called_by("torch.nn.functional"):
            return call.function(call.args[0], FP16_LEAST)
        if _fit_constants(self.rule, call, to_first=self.rule.constant_may_be_tensor):
            if self.rule.takes_bounds:
                return constants.widen_or_tell(call)
            constants.tell_of_lost_eps()
        # Where the CPU lacks a 16-bit kernel, it does so only for a mode of padding other than "constant".
        values = (*call.args, *call.kwargs.values())
        lacks = self.rule.cpu_lacks and any(isinstance(arg, str) and arg != "constant" for arg in values)
        return super().apply(call) if lacks else call.run()


def _loses_floor(args: Args) -> bool:
    return len(args) == 2 and isinstance(args[0], Tensor) and constants.vanishes(args[1], args[0].dtype)


def _fit_constants(rule: Rule, call: Call, *, to_first: bool) -> bool:
    """Clamp constants to the 16-bit range, so that -1e9 still masks. Infinities stay, as in fp32.

    The dtype is the one that the call names, or else that of its first tensor, or the one that all of them share.
    Returns whether a constant is an eps that this dtype loses.
    """
    tensors = [arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, (Tensor, list))]
    named = call.kwargs.get("dtype")
    dtypes = float_dtypes(tensors[:1] if to_first else tensors) if named is None else {named}
    if len(dtypes) != 1 or dtypes.isdisjoint(NARROW):
        return False
    dtype = dtypes.pop()
    limit = constants.largest(dtype)

    def fit(value: object) -> object:
        if isinstance(value, (int, float)) and limit < abs(value) < math.inf:
            return math.copysign(limit, value)
        if rule.constant_may_be_tensor and isinstance(value, Tensor) and value.dim() == 0:
            if value.dtype in FLOATS - NARROW:
                return torch.where(value.abs() == math.inf, value, value.clamp(-limit, limit)).to(dtype)
        return value

    call.args = [*call.args[: rule.constants_from], *map(fit, call.args[rule.constants_from :])]
    call.kwargs = {name: fit(value) for name, value in call.kwargs.items()}
    return any(
        constants.vanishes(value, dtype) or (rule.takes_bounds and constants.rounds_to_one(value, dtype))
        for value in (*call.args[rule.constants_from :], *call.kwargs.values())
    )
