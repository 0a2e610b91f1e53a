"""What is left of the built-in O1 while autocast is off: nothing is narrowed, but 16-bit input still runs."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator

import torch

from ....core.base.compat import NARROW, autocast_enabled
from ....core.base.containers import float_dtypes
from ....core.base.imitation import imitate
from ....core.base.state import Region, Rescue, current, thread
from ....core.casts import regions
from ....core.casts.policies import Call, policy_of
from ....patching import Function, Patches
from ....rules import Policy, Rule
from . import kernels


def install(rules: list[Rule], patches: Patches) -> None:
    """Autocast's kernels are out of reach while it is off, so the rules that still apply then get a second set."""
    _open_rescue_key()
    library, in_force = torch.library.Library("aten", "IMPL"), {rule.name for rule in rules if not rule.in_python}
    patches.on_undo(library._destroy)
    for rule, name, op in kernels._operators():
        if rule.name in in_force:
            library.impl(name, _rescue_kernel(rule, op), regions.RESCUE_KEY)


@functools.lru_cache(maxsize=None)
def _open_rescue_key() -> torch.library.Library:
    """Let every other op pass the key. That is never undone, since a thread may have the key on when O1 ends."""
    library: Any = torch.library.Library("_", "IMPL")
    library.m.fallback_fallthrough(regions.RESCUE_KEY)
    return library


def _rescue_kernel(rule: Rule, op: torch._ops.OpOverload) -> Function:
    outs, in_place = kernels.writes_of(op)
    policy, key = policy_of(rule), torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, regions.RESCUE_KEY))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(key):
            widens = thread.rescue is Rescue.WIDENING and thread.region is Region.NORMAL
            dtypes = float_dtypes((*args, *kwargs.values()))
            mixed = len(dtypes) > 1 and not dtypes.isdisjoint(NARROW)
            if not (widens or (mixed and thread.rescue is Rescue.MIXED)):
                return op(*args, **kwargs)
            # A rule applies as at O1, but with fp32 for its dtype. A product that is 16-bit throughout stays so.
            dtype = torch.float32 if mixed or rule.policy is Policy.FLOAT else None
            return policy.apply(Call(op, args, kwargs, dtype, in_place, outs))

    return kernel


def enter_autocast(original: Function) -> Function:
    """apex knows nothing of autocast, so its O1 goes on in a block that switches that off. Here it only widens."""

    def enter(block: torch.autocast) -> object:
        if block.device not in current.level.autocast:
            return original(block)
        was_enabled = autocast_enabled(block.device)
        regions.Stretch(functools.partial(_switch_autocast, block.device, block._enabled), block).__enter__()
        result = original(block)
        block.prev = was_enabled
        return result

    return _untraced(enter, original)


def exit_autocast(original: Function) -> Function:
    def leave(block: torch.autocast, *args: Any, **kwargs: Any) -> object:
        result = original(block, *args, **kwargs)
        for stretch in [each for each in thread.held if each.owner is block][-1:]:
            stretch.__exit__()
        return result

    return _untraced(leave, original)


def _untraced(method: Function, original: Function) -> Function:
    """torch.compile runs autocast's methods and never traces them. After a graph break, it would trace these."""
    return imitate(torch._disable_dynamo(method), original)


@contextlib.contextmanager
def _switch_autocast(device: str, enabled: bool) -> Iterator[None]:
    if thread.region is not Region.NORMAL or autocast_enabled(device) == enabled:
        yield
        return
    others = [each for each in regions.autocast_stopped() if each != device]
    with regions.inside(Region.NORMAL, others if enabled else [*others, device]):
        with regions.rescuing(thread.rescue if enabled else Rescue.WIDENING):
            yield
