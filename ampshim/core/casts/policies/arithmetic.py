"""The policies of plain arithmetic. torch promotes its operands, so only masks and scalars need care."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ....patching import Args, Function, Kwargs
from ...base.compat import FLOATS, NARROW
from ...base.containers import float_dtypes, is_list_of_tensors, is_strided
from . import constants
from .common import Call, Promote, caster
from .constants import FP16_LEAST, FP16_MAX

_NUMBERS = (float, int)
# A loss scale is no larger than this by default, and the overflow that it causes must be seen.
_LARGEST_SCALE = 2.0**24


class Operator(Promote):
    """torch rounds an fp32 operand with no dimensions, such as a sum or a norm, to the other's 16 bits. O1 does not."""

    widens_any_call = False

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        if len(args) != 2:
            return False
        first, other = args
        if not isinstance(first, Tensor):
            return False
        if isinstance(other, Tensor):
            dtype = first.dtype
            if dtype is other.dtype:
                return False
            return not first.dim() or (dtype in NARROW and (self.rule.in_place or not other.dim()))
        return first.dtype in NARROW and isinstance(other, _NUMBERS) and self.minds(other)

    def minds(self, number: float) -> bool:
        """Whether a call with this constant may need `fit`."""
        return False

    def apply(self, call: Call) -> Any:
        if not self.may_act(call.args, call.kwargs) or call.kwargs not in ({}, {"alpha": 1}):
            return call.run()
        first, other = call.args
        if isinstance(other, Tensor) and constants.widens_results():
            if _is_rounded(first, other) and not call.in_place:
                return call.function(first, other.float())
            if _is_rounded(other, first):
                return self.with_scalar(call, first, other)
        return self.fit(call) if first.dtype in NARROW else call.run()

    def with_scalar(self, call: Call, first: Tensor, scalar: Tensor) -> Any:
        if not call.in_place:
            return call.function(first.float(), scalar)
        # With a dimension, it makes torch compute in fp32. A scalar on the host keeps its precision as it is.
        return call.function(first, scalar[None] if scalar.device == first.device else scalar)

    def fit(self, call: Call) -> Any:
        """Run a call whose first operand is 16-bit."""
        return call.run()


def _is_rounded(scalar: Tensor, other: Tensor) -> bool:
    is_wide_scalar = scalar.dtype is torch.float32 and not scalar.dim()
    return is_wide_scalar and is_strided(other) and other.dtype in NARROW and other.dim() > 0


class Sum(Operator):
    """Keeps a mask finite where a sum stays in 16 bits, and sees to an eps that the sum would lose."""

    def minds(self, number: float) -> bool:
        return number != 0 and not FP16_LEAST <= abs(number) <= FP16_MAX

    def with_scalar(self, call: Call, first: Tensor, scalar: Tensor) -> Any:
        sign = -1 if self.rule.subtracts else 1
        fitted = constants.fit_mask(scalar, first.dtype, sign) if call.in_place else scalar
        return super().with_scalar(call, first, fitted)

    def fit(self, call: Call) -> Any:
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


class Scale(Operator):
    """Keeps a mask finite that is made by multiplying, as in `(1 - keep) * -1e9`."""

    def minds(self, number: float) -> bool:
        return not -FP16_MAX <= number <= _LARGEST_SCALE

    def fit(self, call: Call) -> Any:
        first, factor = call.args
        if isinstance(factor, Tensor) or first.layout is not torch.strided:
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
        lists = [[tensor.dtype for tensor in arg] for arg in args if is_list_of_tensors(arg)]
        return any(dtypes != lists[0] for dtypes in lists)

    def apply(self, call: Call) -> Any:
        lists = [arg for arg in call.args if is_list_of_tensors(arg)]
        if len({len(each) for each in lists}) != 1:
            return call.run()
        targets = [row[0].dtype if call.in_place else _widest(float_dtypes(row)) for row in zip(*lists)]
        args = [_cast_each(arg, targets) if is_list_of_tensors(arg) else arg for arg in call.args]
        return call.function(*args, **call.kwargs)


def group_for_average(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    """AveragedModel pairs its weights with the model's, and refuses a pair of two dtypes. It writes only its own."""
    averages, weights = args[0]
    return call([averages, _cast_each(weights, [each.dtype for each in averages])], *args[1:], **kwargs)


def _widest(dtypes: set[torch.dtype]) -> torch.dtype | None:
    if len(dtypes) < 2:
        return None
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _cast_each(tensors: list[Tensor], targets: list[Any]) -> list[Tensor]:
    return [caster(target)(tensor) if target in FLOATS else tensor for tensor, target in zip(tensors, targets)]
