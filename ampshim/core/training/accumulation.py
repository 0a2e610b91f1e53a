"""Taking one optimizer's gradients through a scaled backward pass, on top of those that it already has."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ..base.compat import NARROW, add_each, copy_each
from ..base.messages import world_size
from .masters import Master
from .unscaling import OverflowCheck, Scale, rescale, unscale

# Small gradients share a flat buffer of at most this many elements, and a larger one is allocated alone. CUDA's
# allocator can then use the blocks that the backward pass has just freed, and need not reserve more.
_MOST_SHARED = 2**18
# When gradients accumulate, the buffers are only scratch, and together hold at most this many elements.
_MOST_SCRATCH = 2**24


class DirectGrads:
    """The gradients of the weights that the optimizer updates itself."""

    def __init__(self) -> None:
        self.params: Sequence[Tensor] = ()
        # The scale that the gradients carry now. None once they are unscaled.
        self.scale: Scale | None = None
        self._aside: list[tuple[Tensor, Tensor]] = []

    def prepare(self, params: Sequence[Tensor], scale: Scale, *, delayed: bool, spoiled: bool) -> None:
        """Make room for gradients that carry `scale`. `spoiled` ones have overflowed, and must not count twice."""
        carried, self.scale, self.params = self.scale, scale, params
        holders = [param for param in params if param.grad is not None]
        if not holders:
            return
        grads: list[Tensor] = [param.grad for param in holders]  # type: ignore[misc]
        # Scaling up what is there needs no second copy, and lets DDP reduce the sum. Otherwise it has to be exact.
        exact = math.frexp(scale)[0] == 0.5 and (scale == 1 or all(grad.dtype not in NARROW for grad in grads))
        if carried is not None or delayed or (not spoiled and (exact or world_size() > 1)):
            with torch.no_grad():
                rescale(grads, float(scale) / (1 if carried is None else float(carried)))
            return
        self._aside = list(zip(holders, grads))
        for param in holders:
            param.grad = None

    def finish(self, check: OverflowCheck | None) -> None:
        assert self.scale is not None
        unscale([param.grad for param in self.params], self.scale, check)
        for param, earlier in self._aside:
            param.grad = earlier if param.grad is None else _add(param.grad, earlier)
        self.scale, self._aside = None, []

    def discard(self) -> None:
        self._aside = []


class MasterGrads:
    """The gradients of 16-bit weights. They stay scaled, and are added, unscaled, to those of the masters."""

    def __init__(self) -> None:
        self.masters: Sequence[Master] = ()
        # The scale of 16-bit gradients that have yet to reach the masters.
        self.scale: Scale | None = None

    def prepare(self, masters: Sequence[Master], scale: Scale) -> None:
        carried, self.scale, self.masters = self.scale, scale, masters
        if carried is None:
            for master in masters:
                if master.value.grad is not None and (not master.has_new_grad or master.param.grad is None):
                    master.value.grad = None
                master.param.grad = None
        else:
            with torch.no_grad():
                rescale([master.param.grad for master in masters], float(scale) / float(carried))

    def finish(self, check: OverflowCheck | None) -> None:
        scale, self.scale = self.scale, None
        assert scale is not None
        dense, grads, devices = [], [], []
        for master in self.masters:
            grad = master.param.grad
            if grad is None:
                if master.has_new_grad and master.value.grad is not None:
                    _restore_witness(master, scale)
                continue
            master.has_new_grad = True
            if grad.is_sparse:
                value, fresh = master.value, grad.to(torch.float32, copy=True)
                unscale([fresh], scale, check)
                value.grad = fresh if value.grad is None else _add(value.grad, fresh)
            else:
                dense.append(master)
                grads.append(grad)
                devices.append(master.layout.device)
        if dense and devices.count(devices[0]) == len(devices):
            _move(dense, grads, scale, check)
            return
        for device in dict.fromkeys(devices):
            here = [index for index, each in enumerate(devices) if each == device]
            _move([dense[index] for index in here], [grads[index] for index in here], scale, check)


def _restore_witness(master: Master, scale: Scale) -> None:
    """This pass did not reach the weight. Without a gradient on it, the master's would pass for discarded."""
    total: Any = master.value.grad
    limit = torch.finfo(master.param.dtype).max
    scaled = total * scale if total.is_sparse else (total * scale).clamp(-limit, limit)
    master.param.grad = scaled.to(master.param.dtype)


def _move(masters: list[Master], grads: list[Tensor], scale: Scale, check: OverflowCheck | None) -> None:
    accumulates = len(masters) > 1 and masters[0].value.grad is not None
    if accumulates and sum([master.layout.length for master in masters]) > _MOST_SCRATCH:
        half = len(masters) // 2
        _move(masters[:half], grads[:half], scale, check)
        _move(masters[half:], grads[half:], scale, check)
        return
    buffers, views = _allocate(masters)
    copy_each(views, grads)
    unscale(buffers, scale, check)
    totals, additions = [], []
    for master, fresh in zip(masters, views):
        value = master.value
        earlier = value.grad
        if earlier is None:
            value.grad = fresh
        elif earlier.is_sparse:
            value.grad = fresh.add_(earlier)
        else:
            totals.append(earlier)
            additions.append(fresh)
    add_each(totals, additions)


def _allocate(masters: list[Master]) -> tuple[list[Tensor], list[Tensor]]:
    """Flat buffers, and each master's view of one. They are new each step, so that they are free during forward."""
    sizes, padded, places = [0], set(), []
    shared = 0
    for master in masters:
        shape, strides, length, padding, _ = master.layout
        index = shared
        if sizes[shared] + length > _MOST_SHARED:
            index = len(sizes)
            sizes.append(0)
            shared = index if length < _MOST_SHARED else shared
        places.append((index, shape, strides, sizes[index]))
        sizes[index] += length
        if padding:
            padded.add(index)
    # The overflow check reads the padding too, which nothing else writes.
    like = masters[0].value
    buffers = [like.new_zeros(size) if index in padded else like.new_empty(size) for index, size in enumerate(sizes)]
    views = [buffers[index].as_strided(shape, strides, offset) for index, shape, strides, offset in places]
    return [buffer for buffer, size in zip(buffers, sizes) if size], views


def drop_discarded(masters: Sequence[Master]) -> None:
    """Follow `param.grad = None`.

    A gradient of zeros says nothing: clipping the model's scaled gradients overflows their norm, and zeroes them all.
    """
    for master in masters:
        if master.has_new_grad and master.param.grad is None:
            master.value.grad = None


def _add(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two gradients, in the memory of one. A sparse one cannot hold a dense sum."""
    return second.add_(first) if first.is_sparse and not second.is_sparse else first.add_(second)
