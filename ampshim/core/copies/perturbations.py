"""Weights that a script moves for a pass and then moves back by arithmetic, as for weight noise, ASAM or DARTS.

In 16 bits `(w + e) - e` is not `w`. Taken for a write, that residue would drown the masters' small updates.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from .masters import Master
from .records import column_sums, have_moved

# A model may run thousands of times between two steps, and each look costs a sync.
_MOST_LOOKS = 8


class _Trail:
    """What one weight has been seen to do since the last step."""

    def __init__(self, master: Master) -> None:
        self.moves = 0
        self.reach: list[Tensor] = []
        self.sums = master.sums if master.sums is not None else column_sums(_recorded(master))


class Perturbations:
    def __init__(self) -> None:
        # These weights have been perturbed before, so they are looked at in every step, and not only in an audit.
        self.watched: dict[Master, None] = {}
        self._trails: dict[Master, _Trail] = {}
        self._looks = 0

    def look(self, masters: Sequence[Master]) -> None:
        """The model is about to run, forward or backward."""
        if self._looks < _MOST_LOOKS:
            self._looks += 1
            self._trails.update({master: _Trail(master) for master in masters if master not in self._trails})
            self._follow(masters)

    def _follow(self, masters: Sequence[Master]) -> None:
        sums = [column_sums(master.param.data) for master in masters]
        moved = have_moved(sums, [self._trails[master].sums for master in masters])
        for master, now in [(masters[index], sums[index]) for index in moved]:
            trail = self._trails[master]
            trail.moves, trail.sums = trail.moves + 1, now
            trail.reach.append(master.param.data.float().abs().max())

    def clean_up(self) -> None:
        """Before a step: where a weight has moved more than once and is back within rounding, put it back exactly."""
        if self._trails:
            self._follow([master for master, trail in self._trails.items() if trail.moves])
        for master, trail in self._trails.items():
            if trail.moves > 1:
                self.watched[master] = None
                weight, recorded = master.param.data, _recorded(master)
                rounding = 2 * torch.finfo(weight.dtype).eps * torch.stack(trail.reach).max()
                weight.copy_(torch.where((weight.float() - recorded.float()).abs() <= rounding, recorded, weight))
        self._looks = 0
        self.forget()

    def forget(self) -> None:
        """amp has itself changed the weights or their layout."""
        self._trails = {}


def _recorded(master: Master) -> Tensor:
    return master.rounded() if master.snapshot is None else master.snapshot
