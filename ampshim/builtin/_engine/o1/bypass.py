"""Guards that apply a rule above the dispatcher, for ops that cost the host less than their Python kernel does.

A guard takes only the calls that are plain at a glance. The kernel sees to all others, and to the op's other names.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from ....core.base.compat import device_type, dispatch_key, is_capturing, is_excluded, is_traced_by_dynamo, set_excluded
from ....core.base.imitation import equal_to, lookup, replace
from ....core.base.state import Region, current, thread
from ....core.casts import guards
from ....core.casts.policies import policy_of
from ....patching import Args, Function, Kwargs
from ....rules import Rule

_ORDINARY = (Tensor, Parameter)


def install(rules: Iterable[Rule]) -> None:
    for rule in rules:
        owner, name = guards.resolve(torch, rule.name)
        original = lookup(owner, name)
        # A script's own wrapper may call other ops, which must still be cast.
        if inspect.isbuiltin(original):
            replace(current.level.patches, owner, name, _guard(rule, original))


@functools.lru_cache(maxsize=16)
def _guard(rule: Rule, function: Function) -> Function:
    policy = policy_of(rule)

    def guard(args: Args, kwargs: Kwargs) -> Any:
        if is_traced_by_dynamo() or not args or type(args[0]) not in _ORDINARY or is_capturing():
            return function(*args, **kwargs)
        device = device_type(args[0])
        key = dispatch_key(device) if device in current.level.autocast else None
        if key is None or thread.region is Region.FP32 or is_excluded(key):
            return function(*args, **kwargs)
        for name, value in kwargs.items():
            if value is not None and (name == "dtype" or isinstance(value, Tensor)):
                return function(*args, **kwargs)
        added: dict[str, Any] = {}
        plain = policy.shortcut(args, added, device, False)
        if plain is None:
            return function(*args, **kwargs)
        kwargs.update(added)
        try:
            set_excluded(key, True)
            return function(*plain, **kwargs)
        finally:
            set_excluded(key, False)

    return equal_to(function, guard)
