"""Which backward passes give all ranks the same gradients, and how ranks with shards reach one verdict."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import torch

from .unscaling import OverflowCheck
from .weights import Weights

# The next backward pass of these wrappers will not be reduced.
_unsynced: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
# These wrappers shard their gradients. Each has the process groups across which it does.
sharded: weakref.WeakKeyDictionary[torch.nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def set_syncing(wrapper: torch.nn.Module, syncing: bool) -> None:
    (_unsynced.discard if syncing else _unsynced.add)(wrapper)


def is_reduced(trained: Sequence[Weights]) -> bool:
    """Whether the pass that just ended gave all ranks the same gradients. One under `no_sync()` does not."""
    if not _unsynced:
        return True
    return not _holding(list(_unsynced), trained)


def agree(check: OverflowCheck, trained: Sequence[Weights]) -> None:
    """Each rank has checked only its own shard, so an overflow on any of them must count on all."""
    wrappers = _holding(list(sharded), trained)
    for group in {id(group): group for wrapper in wrappers for group in sharded[wrapper]}.values():
        flag = check.merged(next(wrappers[0].parameters()).device)
        torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX, group)


def _holding(wrappers: list[torch.nn.Module], trained: Sequence[Weights]) -> list[torch.nn.Module]:
    weights = {id(weight) for each in trained for weight in each.in_model()}
    return [wrapper for wrapper in wrappers if any(id(param) in weights for param in wrapper.parameters())]
