"""Applying one rule to one call."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Sequence, Tuple

import torch
from torch import Tensor

from ...rules import Policy, Rule
from ..base.compat import COMPLEX_HALF, CPU_LACKS_MORE, FLOATS, NARROW
from ..base.containers import float_dtypes, has_sparse, map_arguments
from ..base.state import Region, run, thread
from . import rnn
from .screens import FP16_MAX

Call = Tuple[Sequence[Any], Dict[str, Any]]

PRODUCTS = (Policy.HALF, Policy.ATTENTION, Policy.RNN)
_SHORT = NARROW | {COMPLEX_HALF}
_WEIGHT_SECOND = ("linear", "prelu", "conv", "_conv")


def apply(
    rule: Rule,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    half: torch.dtype | None,
    in_place: bool = False,
    outs: Sequence[str] = ("out",),
) -> Any:
    """Call `function` with its arguments cast as `rule` says.

    `half` is the 16-bit type if the rule applies in full, as at O1. If it is None, only a call that torch
    would refuse is cast.
    """
    policy = rule.policy
    if policy is Policy.FILL or policy is Policy.WRITE:
        args, kwargs = _fit_constants(rule, args, kwargs)
    if policy is Policy.WINDOW and kwargs.get("dtype") in NARROW:
        return function(*args, **{**kwargs, "dtype": torch.float32}).to(kwargs["dtype"])
    found = float_dtypes((*args, *kwargs.values()))
    if found.isdisjoint(_SHORT) or (policy is Policy.FILL and not _mirrors(rule, args, kwargs)):
        return function(*args, **kwargs)

    written = [args[0]] if in_place else [kwargs[name] for name in outs if kwargs.get(name) is not None]
    if policy is Policy.STATISTICS:
        return _normalize(function, args, kwargs)
    if policy is Policy.ATTENTION:
        args, kwargs = _match_attention(rule, args, kwargs, half)
    else:
        target = _target(rule, args, kwargs, found, half, written, in_place)
        if target is not None and written:
            return _call_and_write_back(function, args, kwargs, target, written)
        if target is not None and policy is Policy.RNN and not kwargs:
            args = rnn.cast_arguments(rule.name, args, target)
        elif target is not None:
            args, kwargs = cast_call(args, kwargs, _caster(target))
    return function(*args, **kwargs)


def cast_call(args: Sequence[Any], kwargs: dict[str, Any], cast: Callable[[Tensor], Tensor]) -> Call:
    return [map_arguments(cast, arg) for arg in args], {name: map_arguments(cast, arg) for name, arg in kwargs.items()}


def asks_for_dtype(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the caller named a dtype that a cast to fp32 would contradict."""
    return any(isinstance(arg, torch.dtype) and arg is not torch.float32 for arg in (*args, *kwargs.values()))


def _caster(target: torch.dtype) -> Callable[[Tensor], Tensor]:
    """16-bit tensors are widened, and fp32 ones narrowed. A mix of fp32 and float64 stays torch's business."""

    def cast(tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if dtype is COMPLEX_HALF and target not in NARROW:
            return tensor.to(torch.complex64)
        return tensor.to(target) if dtype in NARROW or (dtype is torch.float32 and target in NARROW) else tensor

    return cast


def _target(
    rule: Rule,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    found: set[torch.dtype],
    half: torch.dtype | None,
    written: list[Any],
    in_place: bool,
) -> torch.dtype | None:
    """The dtype that a call with a 16-bit tensor should run in. None leaves the call alone."""
    policy, mixed = rule.policy, len(found) > 1
    wide = torch.float64 if torch.float64 in found else torch.float32
    if _lacks_kernel(rule, args, kwargs):
        return wide
    if policy is Policy.WRITE and (in_place or not written):
        destination = args[0] if args else kwargs["input"]
        return destination.dtype if mixed and destination.dtype in FLOATS else None
    if policy is Policy.FLOAT and (in_place or (asks_for_dtype(args, kwargs) and not written)):
        return None
    if thread.region is Region.FP32 or (policy is Policy.FLOAT and half is not None and not written):
        return wide
    if policy in PRODUCTS and wide is torch.float32 and not written:
        if mixed and rule.name == "einsum" and not _contracts(args[0]):
            return None
        if half is not None:
            return None if found == {half} else half
        if mixed and thread.region is Region.NORMAL:
            return run.dtype if run.ambient else _weight_dtype(rule, args, kwargs) or wide
    if not mixed:
        return None
    return args[0].dtype if in_place and args[0].dtype in FLOATS else wide


def _lacks_kernel(rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if rule.policy is Policy.ALWAYS_FLOAT or (rule.sparse and has_sparse(tuple(args))):
        return True
    if rule.cpu_lacks:
        return any(isinstance(arg, Tensor) and arg.device.type == "cpu" for arg in (*args, *kwargs.values()))
    if rule.name in ("linalg.norm", "linalg.matrix_norm"):
        # These orders of a matrix norm need its singular values.
        order = args[1] if len(args) > 1 else kwargs.get("ord")
        dim = args[2] if len(args) > 2 else kwargs.get("dim")
        tensor = args[0] if args else next(arg for arg in kwargs.values() if isinstance(arg, Tensor))
        of_matrix = tensor.dim() == 2 if dim is None else isinstance(dim, (tuple, list)) and len(dim) == 2
        return order in (2, -2, "nuc") and (of_matrix or rule.name == "linalg.matrix_norm")
    return False


def _mirrors(rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this is padding with anything but a constant, on a torch whose CPU has no 16-bit kernel for that."""
    return rule.cpu_lacks and any(isinstance(arg, str) and arg != "constant" for arg in (*args, *kwargs.values()))


def _contracts(equation: Any) -> bool:
    """Whether an einsum sums over an index of two operands. If not, it only multiplies, which promotes."""
    if not isinstance(equation, str):
        return True
    operands, _, result = equation.partition("->")
    terms = operands.split(",")
    shared = {letter for letter in operands if letter.isalpha() and sum(letter in term for term in terms) > 1}
    return bool(shared - set(result)) or ("->" in equation and operands.count("...") > 1 and "..." not in result)


def _weight_dtype(rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype | None:
    """The dtype of the call's weight: the argument in that place, or else a parameter or a view of one."""
    if rule.policy is Policy.RNN and not kwargs:
        return min(float_dtypes([args[rnn.weights_index(rule.name, args)]]), key=str)
    if rule.name.startswith(_WEIGHT_SECOND):
        dtype: torch.dtype = (args[1] if len(args) > 1 else kwargs["weight"]).dtype
        return dtype
    for arg in (*args, *kwargs.values()):
        for tensor in arg if isinstance(arg, (list, tuple)) else [arg]:
            if isinstance(tensor, Tensor) and tensor.dtype in NARROW:
                if isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter):
                    return tensor.dtype
    return None


def _call_and_write_back(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: torch.dtype, written: list[Any]
) -> Any:
    """Run an in-place or `out=` call in `target`. If a destination had to be cast, copy the result into it."""
    destinations = [tensor for item in written for tensor in (item if isinstance(item, (list, tuple)) else [item])]
    cast = _caster(target)
    pairs = [(tensor, cast(tensor)) for tensor in destinations]

    def cast_once(tensor: Tensor) -> Tensor:
        stand_ins = [stand_in for destination, stand_in in pairs if destination is tensor]
        return stand_ins[0] if stand_ins else cast(tensor)

    args, kwargs = cast_call(args, kwargs, cast_once)
    result = function(*args, **kwargs)
    for tensor, stand_in in pairs:
        if stand_in is not tensor:
            (tensor if tensor.shape == stand_in.shape else tensor.resize_(stand_in.shape)).copy_(stand_in)
    if isinstance(result, tuple):
        return type(result)(destinations)
    return destinations[0] if isinstance(result, Tensor) else result


def _fit_constants(rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """Clamp constants to fp16's range, so that -1e9 still masks. Infinities stay, as in fp32."""
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, (Tensor, list))]
    dtype: Any = kwargs.get("dtype")
    if dtype is None:
        found = float_dtypes(tensors[:1] if rule.policy is Policy.WRITE or rule.name == "fill" else tensors)
        dtype = found.pop() if len(found) == 1 else None
    if dtype not in NARROW:
        return args, kwargs
    limit = FP16_MAX if dtype is torch.float16 else torch.finfo(dtype).max
    takes_tensor = rule.name.endswith("fill")

    def fit(value: Any) -> Any:
        if isinstance(value, (int, float)) and limit < abs(value) < math.inf:
            return math.copysign(limit, value)
        if takes_tensor and isinstance(value, Tensor) and value.dim() == 0 and value.dtype in FLOATS - NARROW:
            return torch.where(value.abs() == math.inf, value, value.clamp(-limit, limit)).to(dtype)
        return value

    # The first argument is never the constant, and __setitem__'s second is an index.
    kept = 2 if rule.name == "__setitem__" else 1
    return [*args[:kept], *map(fit, args[kept:])], {name: fit(value) for name, value in kwargs.items()}


def _normalize(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Batch norm takes 16-bit input with fp32 parameters, and no other mix."""
    names = ("input", "weight", "bias", "running_mean", "running_var")
    given = {name: value for name, value in (*zip(names, args), *kwargs.items()) if name in names and value is not None}
    found = float_dtypes(given.values())
    if len(found) == 1 or torch.float64 in found:
        return function(*args, **kwargs)
    stored = given["running_mean"].dtype if "running_mean" in given else torch.float32
    target = torch.float32 if run.ambient or thread.region is Region.FP32 else stored
    fixed = {name: _caster(target)(given[name]) for name in given if name != "input" or target in NARROW}
    args, kwargs = _substitute(names, args, kwargs, fixed)
    result = function(*args, **kwargs)
    updates = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats"))
    if target is not stored and updates:
        for name in names[3:]:
            given[name].copy_(fixed[name])
    return result


def _match_attention(rule: Rule, args: Sequence[Any], kwargs: dict[str, Any], half: torch.dtype | None) -> Call:
    names = ("query", "key", "value", "attn_mask")
    given = {**dict(zip(names, args)), **kwargs}
    operands = [given[name] for name in names[:3]]
    found = float_dtypes(operands)
    target = _target(rule, operands, {}, found, half, [], False) if found & NARROW else None
    fixed = {name: _caster(target)(given[name]) if target else given[name] for name in names[:3]}
    query, mask = fixed["query"], given.get("attn_mask")
    # Today's CPU kernel takes an fp32 mask as it is. CUDA's fused kernels want the query's dtype.
    if mask is not None and mask.dtype in FLOATS and mask.dtype is not query.dtype:
        if mask.dtype is not torch.float32:
            fixed["attn_mask"] = mask.to(query.dtype)
        elif query.dtype in NARROW and (query.device.type != "cpu" or CPU_LACKS_MORE):
            lowest = torch.finfo(query.dtype).min
            fixed["attn_mask"] = torch.where(mask == -math.inf, mask, mask.clamp(min=lowest)).to(query.dtype)
    return _substitute(names, args, kwargs, fixed)


def _substitute(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any], fixed: dict[str, Any]) -> Call:
    """Put new values where the caller passed the old ones, by position or by keyword."""
    return (
        [fixed.get(name, arg) for name, arg in zip(names, args)] + list(args[len(names) :]),
        {name: fixed.get(name, arg) for name, arg in kwargs.items()},
    )
