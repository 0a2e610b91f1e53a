"""Comparing many small weights with their masters at once, in a few launches and with no sync."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from ..base.compat import TORCH, copy_each
from .masters import Master, flat_buffer
from .records import differs
from .signals import IS_CHEAP, Signal


class Flat:
    """Masters of one device and dtype, in flat buffers. The methods that follow `gather` work on what it has found."""

    def __init__(self, masters: list[Master]) -> None:
        self.masters, layouts = masters, [master.layout for master in masters]
        self.params, self.values = [master.param for master in masters], [master.value for master in masters]
        narrow, device = layouts[0].weight_dtype, layouts[0].device
        self.weights, self.weight_views = flat_buffer(layouts, narrow)
        self.snapshots, self.snapshot_views = flat_buffer(layouts, narrow)
        self.wide, self.wide_views = flat_buffer(layouts, torch.float32)
        self.signal = Signal(device, torch.bool, 2) if IS_CHEAP else None
        if self.signal is not None:
            # The rows say where a weight has left its snapshot, and where a master had done so at the last pass.
            self._flags = torch.zeros(2, len(self.wide), dtype=torch.bool, device=device)
            self._moved, self._lagged = self._flags.unbind()

    def _claim_snapshots(self) -> None:
        """A snapshot lies in the buffer of the optimizer that compared it last."""
        held = [master.snapshot for master in self.masters]
        if not all(map(operator.is_, held, self.snapshot_views)):
            copy_each(self.snapshot_views, [snapshot for snapshot in held if snapshot is not None])
            for master, view in zip(self.masters, self.snapshot_views):
                master.snapshot = view

    def note_lag(self) -> None:
        """Leave word for the next signal if a master has a write that the model lacks."""
        if self.signal is not None:
            self._claim_snapshots()
            copy_each(self.weight_views, self.values)
            differs(self.weights, self.snapshots, out=self._lagged)

    def gather(self) -> None:
        self._claim_snapshots()
        copy_each(self.weight_views, self.params)
        copy_each(self.wide_views, self.values)

    def _rounded(self) -> Tensor:
        return self.wide.to(self.weights.dtype)

    def _written(self, rounded: Tensor) -> Tensor:
        moved = differs(self.weights, self.snapshots, out=None if self.signal is None else self._moved)
        return moved & differs(self.weights, rounded)

    def lag(self) -> Tensor:
        """Where the masters were written."""
        return differs(self._rounded(), self.snapshots)

    def conflict(self) -> Tensor:
        return self._written(self._rounded()) & self.lag()

    def take(self, *, signals: bool) -> None:
        written = self._written(self._rounded())
        if signals and self.signal is not None:
            self.signal.post(self._flags.any(1))
        if TORCH >= (1, 12):
            torch.where(written, self.weights.float(), self.wide, out=self.wide)
        else:
            self.wide.copy_(torch.where(written, self.weights.float(), self.wide))
        copy_each(self.values, self.wide_views)
        self.snapshots.copy_(self.weights)

    def give(self) -> None:
        rounded = self._rounded()
        self.weights.copy_(torch.where(self._written(rounded), self.weights, rounded))
        copy_each([param.data for param in self.params], self.weight_views)
        self.snapshots.copy_(rounded)
