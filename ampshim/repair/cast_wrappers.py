"""Replacing the wrappers that apex puts around torch's functions at O1."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..core.base.compat import RULES
from ..core.base.containers import float_dtypes
from ..core.base.imitation import lookup
from ..core.casts import guards, wrappers
from ..core.torch_patches.applying import in_force
from ..patching import Args, Function, Kwargs
from ..rules import Policy, Rule
from .apex_modules import amp, by_name

_TARGETS = {"maybe_half": "float16", "maybe_float": "float32", "maybe_bfloat16": "bfloat16"}


def cached_cast(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    _put(by_name(call, args, kwargs), _casting)


def promote(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    _put(by_name(call, args, kwargs), lambda function, given: wrappers.to_widest(_guarded(function, given)))


def promote_in_place(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    """The guard goes outside here, since it must see a mask before the mask is narrowed."""
    _put(by_name(call, args, kwargs), lambda op, given: _guarded(wrappers.to_widest(op, in_place=True), given))


def _rule(given: Kwargs) -> Rule | None:
    return RULES.get(given["fn"]) if wrappers.is_torch_namespace(given["mod"]) else None


def _guarded(function: Function, given: Kwargs) -> Function:
    """apex only promotes the operands of arithmetic, whose masks and constants need their guard as well."""
    rule = _rule(given)
    if rule is None or rule.policy not in (Policy.SUM, Policy.SCALE) or not in_force("rules"):
        return function
    return guards.guarded(rule, given["fn"], function)


def _put(given: Kwargs, make: Callable[[Function, Kwargs], Function]) -> None:
    function = lookup(given["mod"], given["fn"])
    if function is not None:
        amp("utils").set_func_save(given["handle"], given["mod"], given["fn"], make(function, given))


def _casting(function: Function, given: Kwargs) -> Function:
    dtype = _target(given["cast_fn"])
    wrapper = wrappers.to_dtype(
        function, dtype, float64=True, torch_op=wrappers.is_torch_namespace(given["mod"]), rule=_rule(given)
    )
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
