"""What masters and loss scaling need to know of DistributedDataParallel."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable, Sequence

import torch

from ...patching import Patches
from . import masters
from .cycle import Cycle, cycles

# The wrappers whose next backward pass will not be reduced across ranks.
_unsynced: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def set_syncing(wrapper: torch.nn.Module, syncing: bool) -> None:
    (_unsynced.discard if syncing else _unsynced.add)(wrapper)


def is_reduced(cycles: Sequence[Cycle]) -> bool:
    """Whether the pass that just ended gave all ranks the same gradients. One under `no_sync()` does not."""
    if not _unsynced:
        return True
    weights = {id(weight) for cycle in cycles for weight in cycle.weights.in_model()}
    return not any(id(param) in weights for wrapper in _unsynced for param in wrapper.parameters())


def watch_ddp(patches: Patches) -> None:
    def construct(call: Callable[..., None], wrapper: Any, args: Any, kwargs: Any) -> None:
        call(*args, **kwargs)
        if kwargs.get("init_sync", True):
            _broadcast_masters(wrapper)

    def forward(call: Callable[..., Any], wrapper: Any, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            set_syncing(wrapper, getattr(wrapper, "require_backward_grad_sync", True))
        return call(*args, **kwargs)

    ddp = torch.nn.parallel.DistributedDataParallel
    patches.wrap(ddp, "__init__", construct)
    # Newer torch has a method for the start of forward, which torch.compile does not trace.
    patches.wrap(ddp, "_pre_forward" if hasattr(ddp, "_pre_forward") else "forward", forward)
    # Real apex has a class of its own, which either engine may meet. The supplied one is a subclass of torch's.
    apex_ddp: Any = getattr(sys.modules.get("apex.parallel.distributed"), "DistributedDataParallel", ddp)
    if not issubclass(apex_ddp, ddp):
        patches.wrap(apex_ddp, "__init__", construct)
        for name, syncing in (("enable_allreduce", True), ("disable_allreduce", False)):
            if hasattr(apex_ddp, name):
                patches.wrap(apex_ddp, name, _noting(syncing))


def _noting(syncing: bool) -> Callable[..., None]:
    def switch(call: Callable[..., None], wrapper: Any, args: Any, kwargs: Any) -> None:
        call(*args, **kwargs)
        set_syncing(wrapper, syncing)

    return switch


def _broadcast_masters(wrapper: Any) -> None:
    """DDP has just sent rank 0's 16-bit weights to all ranks. The bits that they lack must follow."""
    for cycle in list(cycles):
        if cycle.weights.exact:
            cycle.weights.refresh()
    ignored = getattr(wrapper, "parameters_to_ignore", ())
    found = [masters.find(param) for name, param in wrapper.module.named_parameters() if name not in ignored]
    exact = [master for master in found if master is not None and master.exact]
    masters.catch_up([master for master in found if master is not None])
    group: Any = getattr(wrapper, "process_group", torch.distributed.group.WORLD)
    for master in exact:
        value = master.value.detach()
        sent = value.contiguous()
        group.broadcast(sent, 0).wait()
        value.copy_(sent)
