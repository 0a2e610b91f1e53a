"""Casting the weights of a layer that runs many times, above torch's autocast, which would do it anew at each call."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from ....core.base.compat import autocast_dtype, autocast_enabled, device_type, is_traced_by_dynamo
from ....core.base.containers import has_sparse
from ....core.base.imitation import equal_to, lookup, replace
from ....core.base.state import current
from ....core.casts import guards, weight_cache
from ....core.casts.weight_cache import Sharing
from ....patching import Args, Function, Kwargs
from ....rules import Rule
from .loops import MOST_CALLS, Casts


def install(rules: Iterable[Rule]) -> None:
    patches, swaps = current.level.patches, []
    for rule in rules:
        for owner, name in {(id(owner), name): (owner, name) for owner, name in guards.places(rule)}.values():
            # An object in a class is not bound as a function would be, so of Tensor's methods only `@` shares.
            if not guards.is_in_place(rule, name) and (owner is not Tensor or name.endswith("__")):
                original = lookup(owner, name)
                replace(patches, owner, name, _guard(rule, name, original, owner is Tensor))
                # This guard sees to sparse operands too, which saves a second one.
                patches.claim((id(owner), name))
                swaps += [(original, lookup(owner, name))] if isinstance(owner, ModuleType) else []
    patches.rebind(swaps)


@functools.lru_cache(maxsize=256)
def _guard(rule: Rule, name: str, function: Function, is_method: bool) -> Function:
    count_use, is_traced = weight_cache.count_use, is_traced_by_dynamo
    is_grad_enabled, if_sparse = torch.is_grad_enabled, guards.guarded(rule, name, function) if rule.sparse else None
    held, find_held = weight_cache.held, weight_cache.find_held
    # A script may have put its own wrapper in torch's place, which must see every call.
    is_affine = rule.is_affine and inspect.isbuiltin(function)
    places = (2, 3) if rule.is_cell else (0, 1, 2) if rule.weight_at is None else (rule.weight_at,)

    def guard(args: Args, kwargs: Kwargs) -> Any:
        if if_sparse is not None and has_sparse(args):
            return if_sparse(*args, **kwargs)
        # torch.jit.trace checks with grad off that an op comes from the same line, and names inputs after variables.
        # So there is one plain call, and no variable holds a tensor.
        if not is_traced() and is_grad_enabled():
            casts = find_held(_key(args)) if held and not kwargs else None
            if casts is not None and casts.refill():
                if is_affine:
                    return casts.run_affine(function, args)
                args = casts.put_into(args)
            looping = None
            for place in places:
                sharing = count_use(args[place]) if place < len(args) else None
                if sharing is None:
                    continue
                if sharing is Sharing.CASTS and not kwargs and type(args[place]) is Parameter:
                    looping = place
                elif "out" not in kwargs:
                    args = _with_shared_memory(args, args[place])
            if looping is not None:
                return _call_with_new_casts(function, args, looping, is_affine)
            if kwargs and count_use(kwargs.get("weight")) is not None:
                (kwargs["weight"],) = _with_shared_memory((kwargs["weight"],), kwargs["weight"])
        return function(*args, **kwargs)

    return (lambda *args, **kwargs: guard(args, kwargs)) if is_method else equal_to(function, guard)


def _key(args: Args) -> tuple[int, ...]:
    """The ids of a call's parameters."""
    key: tuple[int, ...] = ()
    for arg in args:
        if type(arg) is Parameter:
            key += (id(arg),)
    return key


def _target(weight: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast this weight now, if any."""
    device = device_type(weight)
    is_cast = weight.dtype is torch.float32 and device in current.level.autocast and autocast_enabled(device)
    return autocast_dtype(device) if is_cast and weight.layout is torch.strided else None


def _with_shared_memory(args: Args, weight: Tensor) -> Args:
    dtype = _target(weight)
    if dtype is None or weight.dim() < 2:
        return args
    copy = weight_cache.cast_into_shared_memory(weight, dtype)
    return tuple([copy if arg is weight else arg for arg in args])


def _call_with_new_casts(function: Function, args: Args, place: int, is_affine: bool) -> Any:
    dtype, params = _target(args[place]), [arg for arg in args if type(arg) is Parameter]
    # A dispatch mode may trace these ops, or expect to see the same ones again in a recomputation.
    if dtype not in MOST_CALLS or torch._C._len_torch_dispatch_stack():
        return function(*args)
    if not all(_target(each) is dtype and not (each.is_nested or each.is_inference()) for each in params):
        return function(*_with_shared_memory(args, args[place]))
    casts = Casts(params, dtype, args[place] if is_affine else None)
    result = casts.run_affine(function, args) if is_affine else function(*casts.put_into(args))
    first = result[0] if isinstance(result, tuple) else result
    weight_cache.hold(_key(args), casts, first.grad_fn if type(first) is Tensor else None)
    return result
