"""Cheap tests that let most calls past a guard. Each says whether a rule may have work in a call."""

from __future__ import annotations

from typing import Any, Callable, Dict, Tuple

import torch
from torch import Tensor

from ...rules import Policy, Rule
from ..base.containers import has_sparse

Screen = Callable[[Tuple[Any, ...], Dict[str, Any]], bool]

FP16_MAX = 65504.0
_SEQUENCES = (list, tuple)
_FLOAT32 = torch.float32


def screen_for(rule: Rule, *, in_full: bool, under_autocast: bool) -> Screen:
    """`in_full` is whether the rule applies as at O1, and not only to the calls that torch would refuse."""
    if rule.cpu_lacks:
        return always
    if rule.policy is Policy.FILL:
        return _has_large_constant if rule.name != "fill" else _is_awkward_write
    if rule.policy is Policy.WRITE:
        return _is_awkward_write
    if rule.policy is Policy.STATISTICS:
        return _has_narrow_parameters
    if rule.sparse:
        # Under autocast, torch's own kernel sees to dense operands.
        return lambda args, kwargs: has_sparse(args) or (not under_autocast and _is_mixed(args, kwargs))
    alone = rule.policy in (Policy.ALWAYS_FLOAT, Policy.WINDOW) or rule.name.startswith("linalg.")
    return always if alone or in_full else _is_mixed


def always(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return True


def _is_mixed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    dtype = None
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, Tensor):
            if dtype is None:
                dtype = arg.dtype
            elif arg.dtype is not dtype:
                return True
        elif type(arg) in _SEQUENCES and arg and type(arg[0]) is not int:
            return True
    return False


def _has_large_constant(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, (int, float)) and abs(arg) > FP16_MAX:
            return True
    return False


def _is_awkward_write(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if kwargs or not args or not isinstance(args[0], Tensor):
        return True
    dtype = args[0].dtype
    for arg in args[1:]:
        if isinstance(arg, Tensor):
            if arg.dtype is not dtype and arg.dtype.is_floating_point:
                return True
        elif isinstance(arg, (int, float)) and abs(arg) > FP16_MAX:
            return True
    return False


def _has_narrow_parameters(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for arg in args[1:5]:
        if arg is not None and arg.dtype is not _FLOAT32:
            return _is_mixed(args, kwargs)
    return bool(kwargs)
