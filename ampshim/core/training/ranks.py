"""Which backward passes DistributedDataParallel reduces across the ranks."""

from __future__ import annotations

import weakref
from typing import Sequence

import torch

from .cycle import Cycle

# The next backward pass of these wrappers will not be reduced.
_unsynced: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def set_syncing(wrapper: torch.nn.Module, syncing: bool) -> None:
    (_unsynced.discard if syncing else _unsynced.add)(wrapper)


def is_reduced(cycles: Sequence[Cycle]) -> bool:
    """Whether the pass that just ended gave all ranks the same gradients. One under `no_sync()` does not."""
    if not _unsynced:
        return True
    weights = {id(weight) for cycle in cycles for weight in cycle.weights.in_model()}
    return not any(id(param) in weights for wrapper in _unsynced for param in wrapper.parameters())
