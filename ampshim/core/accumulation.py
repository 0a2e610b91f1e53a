"""Taking one optimizer's gradients through a scaled backward pass, on top of those that it already has."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from .compat import NARROW, add_each, copy_each
from .gradients import OverflowCheck, Scale, rescale, unscale
from .masters import Master
from .messages import world_size

# CUDA's multi-tensor kernels load four elements at a time from aligned addresses.
_ALIGNMENT = 4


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
        if self.scale is None:
            return
        grads = [param.grad for param in self.params]
        unscale([grad for grad in grads if grad is not None], self.scale, check)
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
            drop_zeroed(masters, spent=True)
            for master in masters:
                master.param.grad = None
        else:
            grads = [master.param.grad for master in masters]
            with torch.no_grad():
                rescale([grad for grad in grads if grad is not None], float(scale) / float(carried))

    def finish(self, check: OverflowCheck | None) -> None:
        scale, self.scale = self.scale, None
        if scale is None:
            return
        by_device: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = {}
        for master in self.masters:
            grad = master.param.grad
            if grad is None:
                continue
            master.grad_version = grad._version
            value, device = master.value, grad.device
            if grad.is_sparse:
                fresh = grad.to(torch.float32, copy=True)
                unscale([fresh], scale, check)
                value.grad = fresh if value.grad is None else _add(value.grad, fresh)
                continue
            if device not in by_device:
                by_device[device] = [], []
            values, grads = by_device[device]
            values.append(value)
            grads.append(grad)
        for values, grads in by_device.values():
            _move(values, grads, scale, check)


def _move(values: list[Tensor], grads: list[Tensor], scale: Scale, check: OverflowCheck | None) -> None:
    # One buffer makes the op count independent of depth. It is new each step, so that it is free during forward.
    offsets, end = [], 0
    for value in values:
        offsets.append(end)
        end += -(-value.numel() // _ALIGNMENT) * _ALIGNMENT
    flat = values[0].new_zeros(end)
    views = [flat.as_strided(value.shape, value.stride(), offset) for value, offset in zip(values, offsets)]
    copy_each(views, grads)
    unscale([flat], scale, check)
    totals, additions = [], []
    for value, view in zip(values, views):
        earlier = value.grad
        if earlier is None:
            value.grad = view
        elif earlier.is_sparse:
            value.grad = view.add_(earlier)
        else:
            totals.append(earlier)
            additions.append(view)
    add_each(totals, additions)


def drop_zeroed(masters: Sequence[Master], *, spent: bool = False) -> None:
    """Follow `model.zero_grad()`, which knows nothing of masters. With `spent`, drop what a step has applied too."""
    for master in masters:
        total, version = master.value.grad, master.grad_version
        if total is None:
            continue
        grad = master.param.grad
        if version is None:
            if spent:
                master.value.grad = None
        elif grad is None:
            master.value.grad = None
        elif grad._version != version:
            # Zeroed in place, or only clipped? The device can tell, without a sync.
            zeroed = (_values(grad) != 0).sum() == 0
            _values(total).masked_fill_(zeroed, 0)
            master.grad_version = grad._version


def _values(grad: Tensor) -> Tensor:
    return grad._values() if grad.is_sparse else grad


def _add(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two gradients, in the memory of one. A sparse one cannot hold a dense sum."""
    return second.add_(first) if first.is_sparse and not second.is_sparse else first.add_(second)
