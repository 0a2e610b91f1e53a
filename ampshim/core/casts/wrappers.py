"""Wrappers that cast every call: apex's own lists, and the functions that a user registers or decorates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ...patching import Args, Function, Kwargs
from ...rules import Policy, Rule
from ..base.compat import FLOATS, NARROW, RULES, convert
from ..base.containers import float_dtypes, has_sparse
from ..base.imitation import lookup, replace
from ..base.state import Region, Rescue, current, thread
from .policies import Call, asks_for_dtype, policy_of
from .policies.constants import with_fitted_mask
from .regions import uncast
from .weight_cache import cast_cached, cast_weight, is_usable

_NORMAL, _FLOAT32 = Region.NORMAL, torch.float32
_PROMOTE = policy_of(Rule("", Policy.PROMOTE, "", ()))
_FLOAT = policy_of(Rule("", Policy.FLOAT, "", ()))


def to_dtype(
    function: Function,
    dtype: torch.dtype | None,
    *,
    float64: bool = False,
    torch_op: bool = False,
    rule: Rule | None = None,
) -> Function:
    """Cast a call's tensors to `dtype`, or to the level's 16-bit type if that is None.

    With `float64`, doubles are cast too, as apex does. With `torch_op`, `out=` and `dtype=` mean what they
    mean in torch. The op's `rule` says whether it takes sparse operands, which run in fp32, or a mask.
    """
    sources = FLOATS if float64 else NARROW | {torch.float32}
    widens, live = dtype is torch.float32, [True]
    sparse, mask_at = (False, None) if rule is None else (rule.sparse, rule.mask_at)

    def cast(value: Any, target: torch.dtype) -> object:
        if isinstance(value, Tensor):
            source = value.dtype
            if source is not target and source in sources and (value.is_cuda or current.level.casts_cpu):
                return convert(value, target) if widens else cast_cached(value, target)
        elif type(value) in (list, tuple):
            return type(value)([cast(item, target) for item in value])
        return value

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        target, region = current.level.dtype, thread.region
        if target is None or not live or not (region is _NORMAL or (widens and region is Region.FP32)):
            return _rescued(function, widens, args, kwargs) if thread.rescue and live else function(*args, **kwargs)
        target = dtype or target
        if torch_op and widens and asks_for_dtype(args, kwargs) and kwargs.get("out") is None:
            return function(*args, **kwargs)
        if sparse and has_sparse(args):
            target = torch.float32
        if kwargs:
            if torch_op and kwargs.get("out") is not None:
                return _PROMOTE.apply(Call(function, args, kwargs))
            kwargs = {name: cast(value, target) for name, value in kwargs.items()}
        if mask_at is not None and "beta" not in kwargs and any(getattr(arg, "is_cuda", False) for arg in args):
            args = tuple(with_fitted_mask(args, mask_at, target))
        # This runs for every layer, so the two usual kinds of argument are dealt with here, without a call.
        arguments, caches = [], target is not _FLOAT32 and not current.level.autocast and is_usable()
        for arg in args:
            kind = type(arg)
            if kind is Parameter and caches and arg.dtype is _FLOAT32 and arg.is_cuda:
                arg = cast_weight(arg, target)
            elif kind is not int and (kind is not Tensor or arg.dtype is not target):
                arg = cast(arg, target)
            arguments.append(arg)
        return function(*arguments, **kwargs)

    # Undo empties this list if it cannot take the wrapper out, because another library has wrapped it.
    vars(wrapper)["live"] = live
    return wrapper


def _rescued(function: Function, widens: bool, args: Args, kwargs: Kwargs) -> Any:
    if thread.region is not Region.UNCAST:
        return function(*args, **kwargs)
    policy = _FLOAT if widens and thread.rescue is Rescue.WIDENING else _PROMOTE
    return policy.apply(Call(function, args, kwargs, _FLOAT32))


def to_widest(function: Function, *, in_place: bool = False) -> Function:
    """Widen the 16-bit tensors of a call that mixes dtypes. `in_place`, they follow the tensor that is written."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(float_dtypes((*args, *kwargs.values()) if kwargs else args)) < 2:
            return function(*args, **kwargs)
        level, is_off = current.level, thread.region is Region.UNCAST and thread.rescue is None
        if level.dtype is None or is_off or not (level.casts_cpu or _on_gpu(args, kwargs)):
            return function(*args, **kwargs)
        return _PROMOTE.apply(Call(function, args, kwargs, None, in_place))

    return wrapper


def _on_gpu(args: Args, kwargs: Kwargs) -> bool:
    values = [item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) in (list, tuple) else [arg])]
    return any(isinstance(value, Tensor) and value.dtype in NARROW and value.is_cuda for value in values)


def for_policy(function: Function, policy: Policy, *, torch_op: bool = False) -> Function:
    if policy is Policy.PROMOTE:
        return to_widest(function)
    return to_dtype(function, None if policy is Policy.HALF else torch.float32, torch_op=torch_op)


def register(owner: object, name: str, policy: Policy) -> None:
    """Put a user's rule in force until the level changes. It overrides the table's rule for that op."""
    function = lookup(owner, name)
    torch_op = is_torch_namespace(owner)
    if torch_op and rule_name(owner, name) in RULES:
        function = _without_casts(function)
    replace(current.level.patches, owner, name, for_policy(function, policy, torch_op=torch_op))


def is_torch_namespace(owner: object) -> bool:
    return owner is Tensor or str(getattr(owner, "__name__", "")).partition(".")[0] == "torch"


def rule_name(owner: object, name: str) -> str:
    """The table's name for `owner.name`, such as "fft.rfft" for torch.fft's."""
    prefix = getattr(owner, "__name__", "").partition(".")[2]
    return name if prefix in ("", "nn.functional") else f"{prefix}.{name}"


def _without_casts(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with uncast():
            return function(*args, **kwargs)

    return call
