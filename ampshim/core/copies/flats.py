"""Comparing many small weights with their masters at once, in a few launches and with no sync."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from ..base.compat import TORCH, copy_each
from .masters import Master, flat_buffer
from .records import bits, differs
from .signals import IS_CHEAP, Signal

_snapshot = operator.attrgetter("snapshot")


class Flat:
    """Masters of one device and dtype, in flat buffers. The methods that follow `gather` work on what it has found."""

    def __init__(self, masters: list[Master]) -> None:
        self.masters, layouts = masters, [master.layout for master in masters]
        self.params, self.values = [master.param for master in masters], [master.value for master in masters]
        narrow, device = layouts[0].weight_dtype, layouts[0].device
        count, (self.wide, self.wide_views) = len(layouts), flat_buffer(layouts, torch.float32)
        # With three rows of one buffer, a single op compares one of them with the other two.
        flat, views = flat_buffer(3 * layouts, narrow)
        rows = flat.view(3, len(self.wide))
        self.snapshots, self.weights, self.rounded = rows.unbind()
        self.snapshot_views, self.weight_views = views[:count], views[count : 2 * count]
        self.rounded_views = views[2 * count :]
        self._by_weights, self._by_masters = (bits(rows)[1], bits(rows)[::2]), (bits(rows)[2], bits(rows)[:2])
        self.signal = Signal(device, torch.uint8, 2) if IS_CHEAP else None
        self._written_row = self._missed_row = None
        self._passes = 0
        # On a CPU an answer costs no sync, and the full comparison's kernels are slow. So there the bytes go first.
        self._bytes = rows.view(torch.uint8).unbind() if IS_CHEAP and device.type == "cpu" and rows.numel() else None
        if self.signal is not None:
            # The rows say where a weight was written, and where a pass since the last signal has missed a write.
            # They are reduced as bytes, at which a CPU is some forty times as fast.
            self._flags = torch.zeros(2, max(len(self.wide), 1), dtype=torch.uint8, device=device)
            self._written_row, self._missed_row = self._flags.view(torch.bool)[:, : len(self.wide)].unbind()

    def _claim_snapshots(self) -> None:
        """A snapshot lies in the buffer of the optimizer that compared it last."""
        held = list(map(_snapshot, self.masters))
        if not all(map(operator.is_, held, self.snapshot_views)):
            copy_each(self.snapshot_views, [snapshot for snapshot in held if snapshot is not None])
            for master, view in zip(self.masters, self.snapshot_views):
                master.snapshot = view

    def _is_as_recorded(self, row: int, views: list[Tensor], tensors: list[Tensor]) -> bool:
        """Whether the tensors are known to equal the snapshots. This spoils the row until the next `gather`."""
        if self._bytes is None:
            return False
        self._claim_snapshots()
        copy_each(views, tensors)
        change = self._bytes[row].bitwise_xor_(self._bytes[0]).amax()
        # A dispatch mode may answer with a subclass that has no value, such as a fake tensor.
        return type(change) is Tensor and not change.tolist()

    def may_have_missed(self) -> bool:
        return not self._is_as_recorded(2, self.rounded_views, self.values)

    def may_have_news(self) -> bool:
        """Whether `take` may find a write, or have a miss to signal."""
        return self._passes > 0 or not self._is_as_recorded(1, self.weight_views, self.params)

    def missed(self) -> Tensor:
        """Where a master has a write that the model lacks. The next signal tells of it too."""
        self._claim_snapshots()
        copy_each(self.weight_views, self.params)
        copy_each(self.rounded_views, self.values)
        self._passes += 1
        if self._missed_row is None or self._passes == 1:
            return _differs_from_both(*self._by_masters, self._missed_row)
        return self._missed_row.logical_or_(_differs_from_both(*self._by_masters, None))

    def has_untold_miss(self) -> bool:
        """The last word of a flat that is being replaced. It costs a sync, after which every signal has arrived."""
        if self._missed_row is None or self.signal is None:
            return False
        missed = self._missed_row.any()
        return type(missed) is Tensor and (bool(missed) or self.signal.read()[1])

    def gather(self) -> None:
        self._claim_snapshots()
        copy_each(self.weight_views, self.params)
        copy_each(self.wide_views, self.values)
        self.rounded.copy_(self.wide)

    def written(self) -> Tensor:
        return _differs_from_both(*self._by_weights, self._written_row)

    def lag(self) -> Tensor:
        """Where the masters were written."""
        return differs(self.rounded, self.snapshots)

    def conflict(self) -> Tensor:
        return self.written() & self.lag()

    def take(self, *, signals: bool) -> None:
        written = self.written()
        if signals and self.signal is not None:
            self.signal.post(self._flags.amax(1))
            self._passes = 0
        if TORCH >= (1, 12):
            torch.where(written, self.weights.float(), self.wide, out=self.wide)
        else:
            self.wide.copy_(torch.where(written, self.weights.float(), self.wide))
        copy_each(self.values, self.wide_views)
        self.snapshots.copy_(self.weights)

    def give(self) -> None:
        self.weights.copy_(torch.where(self.written(), self.weights, self.rounded))
        copy_each([param.data for param in self.params], self.weight_views)
        self.snapshots.copy_(self.rounded)


def _differs_from_both(row: Tensor, others: Tensor, out: Tensor | None) -> Tensor:
    first, second = differs(row, others).unbind()
    return first & second if out is None else torch.logical_and(first, second, out=out)
