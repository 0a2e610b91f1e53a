"""The policies of plain arithmetic. torch promotes its operands, so only masks and constants need care."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ....patching import Args, Function, Kwargs
from ...base.compat import FLOATS, NARROW
from ...base.containers import float_dtypes
from . import constants
from .common import Call, Promote, caster
from .constants import FP16_LEAST, FP16_MAX

_NUMBERS = (float, int)
# A loss scale is no larger than this by default, and the overflow that it causes must be seen.
_LARGEST_SCALE = 2.0**24


class Sum(Promote):
    """Keeps a mask finite where a sum stays in 16 bits, and sees to an eps that the sum would lose."""

    widens_any_call = False

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        if len(args) != 2:
            return False
        first, other = args
        if not isinstance(first, Tensor) or first.dtype not in NARROW:
            return False
        if isinstance(other, Tensor):
            return other.dtype is not first.dtype and not (self.rule.never_in_place and other.dim())
        return isinstance(other, _NUMBERS) and other != 0 and not FP16_LEAST <= abs(other) <= FP16_MAX

    def apply(self, call: Call) -> Any:
        if not self.may_act(call.args, call.kwargs) or call.kwargs.get("alpha", 1) != 1:
            return call.run()
        first, other = call.args
        if constants.vanishes(other, first.dtype):
            return constants.widen_or_tell(call)
        sign = -1 if self.rule.subtracts else 1
        if isinstance(other, Tensor):
            # Out of place, torch widens the result, unless the wide operand has no dimensions.
            if call.in_place or (other.dim() == 0 and first.dim() > 0):
                other = constants.fit_mask(other, first.dtype, sign)
        elif constants.may_widen(call) and constants.largest(first.dtype) < abs(other) < math.inf:
            first = first.float()
        elif constants.mask_threshold(first.dtype) < -sign * other < math.inf:
            other = -sign * constants.mask_value(first.dtype)
        return call.function(first, other, **call.kwargs)


class Scale(Promote):
    """Keeps a mask finite that is made by multiplying, as in `(1 - keep) * -1e9`."""

    widens_any_call = False

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        return len(args) == 2 and isinstance(args[1], _NUMBERS) and not -FP16_MAX <= args[1] <= _LARGEST_SCALE

    def apply(self, call: Call) -> Any:
        if call.kwargs or not self.may_act(call.args, call.kwargs):
            return call.run()
        first, factor = call.args
        if not isinstance(first, Tensor) or first.dtype not in NARROW or first.layout is not torch.strided:
            return call.run()
        if not constants.mask_threshold(first.dtype) < abs(factor) < math.inf:
            return call.run()
        wide = first.float() * factor
        if constants.may_widen(call):
            return wide
        # A mask holds zeros and ones. The overflow of any other value is real, and must be seen.
        fitted = torch.where(first.abs() == 1, wide.detach().sign() * constants.mask_value(first.dtype), wide)
        return first.copy_(fitted) if call.in_place else fitted.to(first.dtype)


class Pairwise(Promote):
    """Promotes each place of a foreach op's lists by itself, since one model's weights differ in dtype."""

    widens_any_call = False

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        lists = [[tensor.dtype for tensor in arg] for arg in args if _is_tensor_list(arg)]
        return any(dtypes != lists[0] for dtypes in lists)

    def apply(self, call: Call) -> Any:
        lists = [arg for arg in call.args if _is_tensor_list(arg)]
        if len({len(each) for each in lists}) != 1:
            return call.run()
        targets = [row[0].dtype if call.in_place else _widest(float_dtypes(row)) for row in zip(*lists)]
        args = [_cast_each(arg, targets) if _is_tensor_list(arg) else arg for arg in call.args]
        return call.function(*args, **call.kwargs)


def group_for_average(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    """AveragedModel pairs its weights with the model's, and refuses a pair of two dtypes. It writes only its own."""
    averages, weights = args[0]
    return call([averages, _cast_each(weights, [each.dtype for each in averages])], *args[1:], **kwargs)


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and isinstance(value[0], Tensor)


def _widest(dtypes: set[torch.dtype]) -> torch.dtype | None:
    if len(dtypes) < 2:
        return None
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _cast_each(tensors: list[Tensor], targets: list[Any]) -> list[Tensor]:
    return [caster(target)(tensor) if target in FLOATS else tensor for tensor, target in zip(tensors, targets)]
