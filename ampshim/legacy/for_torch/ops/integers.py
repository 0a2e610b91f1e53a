"""Integer tensors where torch once had floats, and arithmetic that once kept an integer tensor whole.

`torch.full` of an integer gave floats until torch 1.6, and so did all that came from it. Nothing marks those tensors
today. Where a cure would give another result for them than for true integers, it refuses.
"""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import torch
from torch import Tensor

from ....core.base.compat import is_compiling
from ....patching import Args, Function, Kwargs
from ...hints import tell_once
from ..seen import so_far
from ..signatures import converted, given
from .views import has_no_alias

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FULL = "torch.full of an integer once gave floats, and now gives integers."


def _is_integer(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _INTEGERS


def _may_have_been_float(value: object) -> bool:
    return so_far.integer_full and isinstance(value, Tensor) and value.dtype is torch.int64


def full(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    is_untyped = kwargs.get("dtype") is None and kwargs.get("out") is None
    if is_untyped and isinstance(given(args, kwargs, 1, "fill_value"), (int, numbers.Integral)):
        if kwargs.get("requires_grad"):
            kwargs["dtype"] = torch.get_default_dtype()
        else:
            so_far.integer_full = True
    return call(*args, **kwargs)


def draw(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """True integers never took a draw. An alias would miss the write, so with one, torch's error stands."""
    tensor = args[0]
    if _may_have_been_float(tensor) and tensor._base is None and has_no_alias(tensor):
        tensor.data = tensor.to(torch.get_default_dtype())
    return call(*args, **kwargs)


def write(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    result = call(*args, **kwargs)
    if _may_have_been_float(args[0] if result is None else result):
        for value in filter(_has_fraction, (*args[1:], *kwargs.values())):
            so_far.lost_fraction = True
            if not (isinstance(value, Tensor) or is_compiling()):
                tell_once(
                    f"a fraction was lost in a write to an integer tensor. {_FULL} If the tensor came from it, give "
                    "it dtype=torch.float."
                )
    return result


def _has_fraction(value: Any) -> bool:
    """To look into a tensor would cost a sync, so any floats count."""
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, (float, numbers.Real)) and value % 1 != 0


def loss(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    scores, target = given(args, kwargs, 0, "input"), given(args, kwargs, 1, "target")
    if _is_integer(target) and isinstance(scores, Tensor) and scores.is_floating_point():
        if so_far.lost_fraction:
            raise RuntimeError(
                f"These labels are integers, and may have lost a fraction, as in fill_(0.9). {_FULL} "
                "Give the torch.full that makes them dtype=torch.float."
            )
        args = converted(args, kwargs, 1, "target", lambda _: target.to(scores.dtype))
    return call(*args, **kwargs)


def _whole(value: Any, tensor: Tensor) -> Any:
    """A float as an integer, if the tensor can hold it. torch would wrap a larger integer around."""
    # torch cut off a fraction here too, which made `count *= 0.9` zero. That is better left an error.
    if not (_is_float(value) and float(value).is_integer()):
        return value
    limits = torch.iinfo(tensor.dtype)
    return int(value) if limits.min <= int(value) <= limits.max else value


def _is_float(value: object) -> bool:
    """NumPy's floats count too."""
    return isinstance(value, (float, numbers.Real)) and not isinstance(value, (int, numbers.Integral))


def update(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if _is_integer(args[0]) and any(_is_float(value) for value in (*args, *kwargs.values())):
        whole = functools.partial(_whole, tensor=args[0])
        args, kwargs = tuple(map(whole, args)), {name: whole(value) for name, value in kwargs.items()}
    return call(*args, **kwargs)


def clamp(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """A bound was read as a number, be it a tensor, and cut toward zero."""
    tensor = given(args, kwargs, 0, "input")
    if not _is_integer(tensor):
        return call(*args, **kwargs)

    def cut(bound: Any) -> Any:
        is_number = isinstance(bound, Tensor) and bound.dim() == 0 and bound.is_floating_point()
        number = bound.item() if is_number else bound
        if not (_is_float(number) and math.isfinite(number)):
            return bound
        return _whole(number if _may_have_been_float(tensor) else float(int(number)), tensor)

    return call(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})


def divide_in_place(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if len(args) == 2 and not kwargs and _was_cut(*args):
        return args[0].div_(_whole(args[1], args[0]), rounding_mode="trunc")
    return call(*args, **kwargs)


def divide(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if len(kwargs) == 1 and _is_integer(kwargs.get("out")) and len(args) == 2 and _was_cut(*args):
        return call(args[0], _whole(args[1], args[0]), rounding_mode="trunc", **kwargs)
    return call(*args, **kwargs)


def _was_cut(dividend: Any, divisor: object) -> bool:
    if not (_is_integer(dividend) and (isinstance(_whole(divisor, dividend), int) or _is_integer(divisor))):
        return False
    if _may_have_been_float(dividend):
        raise RuntimeError(
            "This division of an integer tensor once cut its fraction off, unless the tensor came from torch.full. "
            f"{_FULL} Give each torch.full a dtype, or write // here."
        )
    return True
