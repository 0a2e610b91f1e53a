"""`amp.register_*_function` holds from when it is called."""

from __future__ import annotations

from ..core.base.state import current
from ..core.casts import wrappers
from ..patching import Args, Function, Kwargs
from ..rules import Policy
from .apex_modules import amp, by_name

_POLICIES = {"register_float_function": Policy.FLOAT, "register_promote_function": Policy.PROMOTE}


def queues() -> list[set[object]]:
    return [amp("amp")._USER_CAST_REGISTRY, amp("amp")._USER_PROMOTE_REGISTRY]


def register(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    if current.level.is_o1:
        given = by_name(call, args, kwargs)
        wrappers.register(given["module"], given["name"], _POLICIES.get(call.__name__, Policy.HALF))
