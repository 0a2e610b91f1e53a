"""Sparing a backward pass the hand-over to autograd's thread of the GPU, which costs the host much of what casts do.

Those threads are there so that several GPUs work at once. With one, the caller only waits for it.
"""

from __future__ import annotations

import collections
import itertools
from typing import Iterator

import torch
from torch import Tensor

from ...core.base.state import current
from ...core.torch_patches.applying import in_force

# Asking the allocator costs much of what is saved, so a GPU that was idle is looked at once in this many passes.
_LOOK_EVERY = 32
_passes: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
# A GPU stays here for good. A short last batch must not switch threads off for code that waits across them.
_in_use: set[int] = set()


def spare(loss: Tensor, block: Iterator[Tensor]) -> Iterator[Tensor]:
    """The generator of a `scale_loss` block, whose passes stay on the caller's thread if that loses nothing."""
    if current.level.dtype is not None and loss.is_cuda and in_force("hand_over") and _is_only_gpu(loss.get_device()):
        return _on_this_thread(block)
    return block


def _on_this_thread(block: Iterator[Tensor]) -> Iterator[Tensor]:
    # Blocks of several asyncio tasks may end in any order, so only the one that switches threads off puts them back.
    if not torch.autograd.is_multithreading_enabled():
        yield from block
        return
    with torch.autograd.set_multithreading_enabled(False):
        yield from block


def _is_only_gpu(index: int) -> bool:
    """Whether this is the current GPU, and no other has been seen to hold a tensor."""
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    if has_context is None or not torch.cuda.is_initialized() or index != torch.cuda.current_device():
        return False
    return all(
        other == index or not has_context(other) or _is_idle(other) for other in range(torch.cuda.device_count())
    )


def _is_idle(index: int) -> bool:
    """A rank often has a context on GPU 0 that it does not use. Only torch's own allocator can tell."""
    if index not in _in_use and next(_passes[index]) % _LOOK_EVERY == 0:
        is_native = torch.cuda.get_allocator_backend() == "native"
        if not is_native or torch.cuda.memory_stats_as_nested_dict(index)["allocation"]["all"]["current"]:
            _in_use.add(index)
    return index not in _in_use
