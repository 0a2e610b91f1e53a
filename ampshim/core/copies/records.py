"""Telling by value whether a tensor was written. Its version cannot: `.data` and collectives do not raise that."""

from __future__ import annotations

import contextlib
from typing import Callable, ContextManager, Iterator

import torch
from torch import Tensor

from ..base.compat import NARROW, TORCH, untracked
from ..base.state import Region, thread

# A tensor of up to this many elements is remembered by a copy, and a larger one by `column_sums`.
MOST_COPIED = 2**14
# This is a prime, so that moving a matrix's rows or columns moves their values to other sums.
_COLUMNS = 509
_in_inference_mode: Callable[[], bool] = getattr(torch, "is_inference_mode_enabled", bool)


def column_sums(tensor: Tensor) -> Tensor:
    """A fingerprint of a few kilobytes, for one launch and no scratch memory.

    It can miss only a change that fp32 rounds out of a sum, or changes that cancel exactly in every column.
    """
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).contiguous()
    rows = max(1, tensor.numel() // _COLUMNS)
    # The rows overlap by as much as the last one needs in order to reach the end.
    table = tensor.as_strided((rows, tensor.numel() - (rows - 1) * _COLUMNS), (_COLUMNS, 1))
    return table.sum(0, dtype=torch.float32)


def has_moved(tensor: Tensor, sums: Tensor) -> Tensor:
    """Whether a finite sum is no longer what it was, as a flag on the device."""
    return ((column_sums(tensor) - sums).abs() > 0).any()


def have_moved(now: list[Tensor], before: list[Tensor], *, if_not_finite: bool) -> list[int]:
    """The places at which two lists of sums differ, for a sync on each device. One that stays infinite may count."""
    moved = []
    for device in {sums.device for sums in now}:
        here = [index for index, sums in enumerate(now) if sums.device == device]
        change = torch.cat([now[index] for index in here]) - torch.cat([before[index] for index in here])
        changed = change != 0 if if_not_finite else change.abs() > 0
        if changed.any():
            parts = changed.cpu().split([len(now[index]) for index in here])
            moved += [index for index, part in zip(here, parts) if part.any()]
    return moved


def bits(tensor: Tensor) -> Tensor:
    """A 16-bit tensor as integers, where torch allows that view."""
    return tensor.view(torch.int16) if tensor.dtype in NARROW and TORCH >= (1, 11) else tensor


def differs(first: Tensor, second: Tensor) -> Tensor:
    """Where two tensors differ. A NaN that has stayed a NaN does not."""
    first, second = bits(first), bits(second)
    if first.dtype is torch.int16:
        return first != second
    return (first != second) & ((first == first) | (second == second))


def any_true(masks: list[Tensor]) -> bool:
    """Whether any element of any mask is set, for one sync."""
    return bool(masks) and bool(torch.stack([mask.any().to(masks[0].device) for mask in masks]).any())


def bookkeeping() -> ContextManager[object]:
    """Ops inside are out of reach of autograd, casts and `fp32()`, and make tensors that outlive inference mode."""
    return _leave_modes() if thread.region is Region.FP32 or _in_inference_mode() else untracked()


@contextlib.contextmanager
def _leave_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _in_inference_mode():
            stack.enter_context(torch.inference_mode(False))
        if TORCH >= (2, 0):
            stack.enter_context(torch._C.DisableTorchFunction())
        with untracked():
            yield
