"""Taking one optimizer's gradients through a scaled backward pass, on top of those that it already has."""

from __future__ import annotations

import functools
import math
from typing import List, Sequence, Tuple

import torch
from torch import Tensor

from ..base.compat import NARROW, add_each, copy_each, is_as_marked, is_marked, mark, untracked
from ..base.messages import world_size
from ..base.protocols import Scale
from ..copies.masters import Layout, Master
from .unscaling import OverflowCheck, is_one, rescale, unscale

# Each weight stands with the gradient that it had before a pass.
SetAside = List[Tuple[Tensor, Tensor]]
# A gradient lies in the buffer of this index, with this shape, these strides and this offset.
_Place = Tuple[int, Tuple[int, ...], Tuple[int, ...], int]

# Small gradients share a flat buffer of at most this many elements, and a larger one is allocated alone. CUDA's
# allocator can then use the blocks that the backward pass has just freed, and need not reserve more.
_MOST_SHARED = 2**18
# When gradients accumulate, the buffers are only scratch, and together hold at most this many elements.
_MOST_SCRATCH = 2**24


def prepare_direct(
    params: Sequence[Tensor], carried: Scale | None, scale: Scale, *, delayed: bool, overflowed: bool
) -> SetAside:
    """Get the gradients of weights that have no master, which carry the scale `carried` or none, ready for a pass.

    They are either brought to the pass's scale, or set aside, to be added back by `unscale_direct`.
    """
    held = [(param, param.grad) for param in params if param.grad is not None]
    if not held:
        return []
    # Scaling up what is there needs no second copy, and lets DDP reduce the sum. It is done where it is exact or
    # needed, but not after an overflow, which this pass's check would count a second time.
    # A scale that is on the device meets only fp32 gradients, and to look at it would be a sync.
    exact = isinstance(scale, Tensor) or (
        math.frexp(scale)[0] == 0.5 and (scale == 1 or all(grad.dtype not in NARROW for _, grad in held))
    )
    if carried is not None or delayed or (not overflowed and (exact or world_size() > 1)):
        factor = scale if carried is None else float(scale) / float(carried)
        grads = _apart_from_graphs([param for param, _ in held], factor, None)
        with torch.no_grad():
            rescale(grads, factor)
        return []
    for param, _ in held:
        param.grad = None
    return held


def unscale_direct(params: Sequence[Tensor], scale: Scale, check: OverflowCheck | None, aside: SetAside) -> None:
    grads = [grad for grad in [param.grad for param in params] if grad is not None]
    if True in [grad.requires_grad for grad in grads]:
        grads = _apart_from_graphs(params, 1 / scale, check)
    with untracked():
        unscale(grads, scale, check)
    for param, earlier in aside:
        param.grad = earlier if param.grad is None else _add(param.grad, earlier)


def _apart_from_graphs(params: Sequence[Tensor], factor: Scale, check: OverflowCheck | None) -> list[Tensor]:
    """Multiply the gradients that `create_graph=True` made, so that their derivatives follow. Returns the others."""
    others = []
    for param in params:
        if param.grad is not None and param.grad.requires_grad:
            param.grad = _multiplied(param.grad, factor, check)
        elif param.grad is not None:
            others.append(param.grad)
    return others


def _multiplied(grad: Tensor, factor: Scale, check: OverflowCheck | None) -> Tensor:
    with torch.enable_grad():
        product = grad * factor
    with untracked():
        unscale([product.data], 1.0, check)
    return product


def prepare_masters(masters: Sequence[Master], carried: Scale | None, scale: Scale) -> None:
    """Clear the 16-bit gradients for a pass. If they carry a scale that their masters have yet to get, they stay."""
    if carried is not None:
        with torch.no_grad():
            rescale([master.param.grad for master in masters], float(scale) / float(carried))
        return
    for master in masters:
        grad, master.kept, master.unseen = master.param.grad, None, None
        if not master.has_new_grad or grad is None:
            master.value.grad = None
        master.zeroed = master.zeroed and grad is not None and is_as_marked(grad, master.grad_mark)
        # Dense zeros are made again if the pass misses the weight. Sparse ones cost nothing, and stay.
        if grad is not None and not (master.zeroed and grad.is_sparse):
            master.param.grad = None


def add_to_masters(masters: Sequence[Master], scale: Scale, check: OverflowCheck | None) -> None:
    """Add the 16-bit gradients, unscaled, to those of the masters. The 16-bit ones stay scaled, as in apex."""
    by_device: dict[torch.device, tuple[list[Master], list[Tensor]]] = {}
    device = None
    for master in masters:
        grad = master.param.grad
        if grad is None and master.zeroed:
            master.param.grad = grad = torch.zeros_like(master.param.data)
        if grad is None:
            # This pass missed the weight. With no gradient there, `drop_discarded` would drop the master's.
            if master.has_new_grad and master.value.grad is not None:
                scaled, limit = master.value.grad.detach() * scale, torch.finfo(master.param.dtype).max
                master.param.grad = (scaled if scaled.is_sparse else scaled.clamp(-limit, limit)).to(master.param.dtype)
                master.grad_mark, master.grad_scale = mark(master.param.grad), scale
            continue
        master.has_new_grad, master.zeroed, master.grad_mark, master.grad_scale = True, False, mark(grad), scale
        if grad.is_sparse or grad.requires_grad:
            with torch.enable_grad():
                value, fresh = master.value, _multiplied(grad.float(), 1 / scale, check)
            value.grad = fresh if value.grad is None else _add(value.grad, fresh)
            continue
        if master.layout.device is not device:
            device = master.layout.device
            dense, grads = by_device.setdefault(device, ([], []))
        dense.append(master)
        grads.append(grad)
    with untracked():
        for dense, grads in by_device.values():
            _move(dense, grads, scale, check)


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
    sizes, padded, places = _plan(tuple([master.layout for master in masters]))
    # The overflow check reads the padding too, which nothing else writes.
    like = masters[0].value
    buffers = [like.new_zeros(size) if index in padded else like.new_empty(size) for index, size in enumerate(sizes)]
    views = [buffers[index].as_strided(shape, strides, offset) for index, shape, strides, offset in places]
    return [buffer for buffer, size in zip(buffers, sizes) if size], views


@functools.lru_cache(maxsize=64)
def _plan(layouts: tuple[Layout, ...]) -> tuple[list[int], set[int], list[_Place]]:
    """The buffers' sizes, the indices of those that have padding, and each gradient's place."""
    sizes, padded, places = [0], set(), []
    shared = 0
    for layout in layouts:
        shape, strides, length, padding = layout.shape, layout.strides, layout.length, layout.padding
        index = shared
        if sizes[shared] + length > _MOST_SHARED:
            index = len(sizes)
            sizes.append(0)
            shared = index if length < _MOST_SHARED else shared
        places.append((index, shape, strides, sizes[index]))
        sizes[index] += length
        if padding:
            padded.add(index)
    return sizes, padded, places


def has_plain_grad(master: Master) -> bool:
    """Whether the weight's own gradient is a true one that its master has yet to get, as after a plain `backward()`."""
    grad, marked = master.param.grad, master.grad_mark
    if grad is None:
        return False
    if master.zeroed:
        return not is_as_marked(grad, marked)
    if master.value.grad is None:
        return not is_marked(grad, marked) or is_one(master.grad_scale)
    return is_marked(master.value.grad, master.kept) and master.is_outdated() and is_one(master.grad_scale)


def keep(masters: Sequence[Master]) -> None:
    """These masters' gradients may be used again, but only until their weights have others."""
    for master in masters:
        if master.has_new_grad and master.value.grad is not None:
            master.kept = mark(master.value.grad)


def drop_kept(masters: Sequence[Master]) -> None:
    """Drop a gradient that a master has kept, if the script has set that of its weight to None."""
    for master in masters:
        if master.kept is not None and master.param.grad is None and is_marked(master.value.grad, master.kept):
            master.value.grad = master.kept = None


def drop_discarded(masters: Sequence[Master]) -> None:
    """Drop a master's gradient if the script has set that of its weight to None.

    A gradient of zeros says nothing: clipping the model's scaled gradients overflows their norm, and zeroes them all.
    """
    for master in masters:
        if master.has_new_grad and master.param.grad is None:
            master.value.grad = None


def follow_zeroed(masters: Sequence[Master]) -> None:
    """The weights' own gradients have just been zeroed or set to None."""
    for master in masters:
        grad = master.param.grad
        master.value.grad, master.has_new_grad, master.zeroed = None, False, grad is not None
        master.grad_mark, master.kept, master.unseen = None if grad is None else mark(grad), None, None


def zero(masters: Sequence[Master], *, to_none: bool) -> None:
    """`zero_grad` for the weights that have masters. The masters' own zeros take no memory until a pass or a step."""
    if to_none:
        for master in masters:
            master.param.grad = master.value.grad = master.grad_mark = master.kept = master.unseen = None
            master.has_new_grad = master.zeroed = False
        return
    for param in [master.param for master in masters]:
        if param.grad is not None:
            param.grad = param.grad.detach().zero_() if param.grad.requires_grad else param.grad.zero_()
    follow_zeroed(masters)


def show_zeros(masters: Sequence[Master]) -> None:
    for master in masters:
        if master.zeroed and master.param.grad is not None:
            master.value.grad = master.param.grad.to(torch.float32, copy=True)


def _add(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two gradients, in the memory of one. A sparse one cannot hold a dense sum."""
    if first.requires_grad or second.requires_grad:
        return second + first if first.is_sparse else first + second
    return second.add_(first) if first.is_sparse and not second.is_sparse else first.add_(second)
