"""What masters and loss scaling need to learn from DistributedDataParallel, torch's or real apex's."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...patching import Args, Function, Kwargs
from ..training import masters, ranks
from ..training.cycle import cycles


def construct(call: Function, wrapper: DistributedDataParallel, args: Args, kwargs: Kwargs) -> None:
    """DDP sends rank 0's 16-bit weights to all ranks. The masters hold bits that those lack, so they are sent too."""
    call(*args, **kwargs)
    if not kwargs.get("init_sync", True):
        return
    for cycle in list(cycles):
        if cycle.weights.exact:
            cycle.weights.refresh()
    ignored = getattr(wrapper, "parameters_to_ignore", ())
    params = [param for name, param in wrapper.module.named_parameters() if name not in ignored]
    found = [master for master in map(masters.find, params) if master is not None]
    masters.catch_up(found)
    group: Any = getattr(wrapper, "process_group", torch.distributed.group.WORLD)
    for value in (master.value.detach() for master in found if master.exact):
        sent = value.contiguous()
        group.broadcast(sent, 0).wait()
        value.copy_(sent)


def forward(call: Function, wrapper: DistributedDataParallel, args: Args, kwargs: Kwargs) -> object:
    if torch.is_grad_enabled():
        ranks.set_syncing(wrapper, getattr(wrapper, "require_backward_grad_sync", True))
    return call(*args, **kwargs)


def switch_allreduce(call: Function, wrapper: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    ranks.set_syncing(wrapper, not wrapper._disable_allreduce)
