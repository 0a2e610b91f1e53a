"""Replacing the wrappers that apex puts around torch's functions at O1."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..core.base.compat import RULES
from ..core.base.containers import float_dtypes
from ..core.base.imitation import lookup
from ..core.casts import wrappers
from ..patching import Args, Function, Kwargs
from .apex_modules import amp, by_name

_TARGETS = {"maybe_half": "float16", "maybe_float": "float32", "maybe_bfloat16": "bfloat16"}


def cached_cast(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    _put(by_name(call, args, kwargs), _casting)


def promote(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    _put(by_name(call, args, kwargs), lambda function, _: wrappers.to_widest(function))


def promote_in_place(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    _put(by_name(call, args, kwargs), lambda function, _: wrappers.to_widest(function, in_place=True))


def _put(given: Kwargs, make: Callable[[Function, Kwargs], Function]) -> None:
    function = lookup(given["mod"], given["fn"])
    if function is not None:
        amp("utils").set_func_save(given["handle"], given["mod"], given["fn"], make(function, given))


def _casting(function: Function, given: Kwargs) -> Function:
    dtype = _target(given["cast_fn"])
    torch_op = wrappers.is_torch_namespace(given["mod"])
    sparse = torch_op and given["fn"] in RULES and RULES[given["fn"]].sparse
    wrapper = wrappers.to_dtype(function, dtype, float64=True, torch_op=torch_op, sparse=sparse)
    if not given["verbose"]:
        return wrapper

    def announce(*args: Any, **kwargs: Any) -> Any:
        if given["handle"].is_active() and float_dtypes((*args, *kwargs.values())) - {dtype}:
            print(f"{'Half->Float' if dtype is torch.float32 else 'Float->Half'} ({given['fn']})")
        return wrapper(*args, **kwargs)

    return announce


def make_promote_wrapper(call: Function, _: None, args: Args, kwargs: Kwargs) -> Function:
    return wrappers.to_widest(args[0])


def make_cast_wrapper(call: Function, _: None, args: Args, kwargs: Kwargs) -> Function:
    return wrappers.to_dtype(args[0], _target(args[1]), float64=True)


def _target(cast_function: Function) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _TARGETS[getattr(cast_function, "func", cast_function).__name__])
    return dtype


def unless_in_place(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    """apex refuses `exp_` and its kind on 16 bits. They work, and round once. A ban by name stays."""
    if not args[1].endswith("_"):
        call(*args, **kwargs)
