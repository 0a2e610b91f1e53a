"""`amp.register_*_function` holds from when it is called, and through every later `initialize`."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ..core.base.state import run
from ..core.casts import wrappers
from ..patching import Patches
from ..rules import Policy
from .apex_modules import amp, by_name, wrap_public

_POLICIES = {"half": Policy.HALF, "bfloat16": Policy.HALF, "float": Policy.FLOAT, "promote": Policy.PROMOTE}


def apply(patches: Patches) -> None:
    module = amp("amp")
    queues = [module._USER_CAST_REGISTRY, module._USER_PROMOTE_REGISTRY]
    for queue in queues:
        patches.on_undo(functools.partial(queue.intersection_update, set(queue)))

    def init(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        registered = [set(queue) for queue in queues]
        try:
            return call(*args, **kwargs)
        finally:
            for queue, entries in zip(queues, registered):
                queue.update(entries)

    wrap_public(patches, "amp", "init", init)
    for kind, policy in _POLICIES.items():
        if hasattr(module, f"register_{kind}_function"):
            wrap_public(patches, "amp", f"register_{kind}_function", functools.partial(_register, policy))


def _register(policy: Policy, call: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    call(*args, **kwargs)
    if run.ambient:
        given = by_name(call, args, kwargs)
        wrappers.register(given["module"], given["name"], policy)
