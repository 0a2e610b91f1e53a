"""Hearing from the device that a script has changed something, at every step and with no sync."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..base.compat import TORCH, Mark, copy_each, subtract_each
from .masters import Layout, Master, flat_buffer

# The host may run at least half this many steps ahead of the device before a number that it has not read is lost.
_SLOTS = 32
# Older torch has no batched copy, and relies on the audits alone.
IS_CHEAP = TORCH >= (2, 1)


class Signal:
    """The device writes numbers to the host's memory when it gets to them, and the host looks without waiting."""

    def __init__(self, device: torch.device, dtype: torch.dtype, width: int) -> None:
        self._width, pinned = width, device.type == "cuda"
        self._numbers = torch.zeros(_SLOTS * width, dtype=dtype, device="cpu", pin_memory=pinned)
        self._slots, self._posted = self._numbers.split(width), 0
        self._heard, self._read_at = [False] * width, 0

    def post(self, numbers: Tensor) -> None:
        # Steps that are skipped, or that only accumulate, post without reading.
        if self._posted - self._read_at >= _SLOTS // 2:
            self._heard = self.read()
        self._posted += 1
        self._slots[self._posted % _SLOTS].copy_(numbers, non_blocking=True)

    def read(self) -> list[bool]:
        """For each place in a post, whether a positive number has arrived there since the last call."""
        numbers, heard = self._numbers.tolist(), self._heard
        self._heard, self._read_at = [False] * self._width, self._posted
        if not any(numbers):
            return heard
        self._numbers.zero_()
        return [was or any(number > 0 for number in numbers[place :: self._width]) for place, was in enumerate(heard)]


class GradientRecord:
    """The small 16-bit gradients as a pass left them. An edit that is made to all of a model's shows in these too."""

    def __init__(self) -> None:
        self._layouts: list[Layout] = []
        self._kept: list[tuple[Master, Mark | None]] = []

    def keep(self, masters: Sequence[Master]) -> None:
        self._kept, grads, layouts = [], [], []
        device = dtype = None
        for master in masters if IS_CHEAP else ():
            grad, layout = master.param.grad, master.layout
            if master.sums is not None or grad is None or grad.is_sparse:
                continue
            if device is None:
                device, dtype = layout.device, layout.weight_dtype
            if layout.device is device and layout.weight_dtype is dtype:
                self._kept.append((master, master.grad_mark))
                grads.append(grad)
                layouts.append(layout)
        if layouts and layouts != self._layouts:
            self._layouts, self._signal = layouts, Signal(layouts[0].device, layouts[0].weight_dtype, 1)
            self._flat, self._views = flat_buffer(layouts, layouts[0].weight_dtype)
        copy_each(self._views if layouts else [], grads)

    def has_heard_of_an_edit(self) -> bool:
        """On a GPU, the answer for one step comes at a later one."""
        kept, self._kept = self._kept, []
        if not kept:
            return False
        grads = [master.param.grad for master, marked in kept if master.grad_mark is marked]
        same = [grad for grad in grads if grad is not None]
        if len(same) == len(kept) and self._flat.numel():
            subtract_each(self._views, same)
            # After an overflow this is NaN, which raises no signal.
            self._signal.post(torch.linalg.vector_norm(self._flat))
        return self._signal.read()[0]
