"""Weights that a script moves for a pass and then moves back by arithmetic, as for weight noise, ASAM or DARTS.

In 16 bits `(w + e) - e` is not `w`. Taken for a write, that residue would drown the masters' small updates.
"""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from .masters import Master
from .records import column_sums, have_moved

# A model may run forward thousands of times between two steps, and each look costs a sync.
_MOST_LOOKS = 8
# A weight is watched for this many steps after it was perturbed, and for fewer after it was only written.
_AFTER_PERTURBATION, _AFTER_WRITE = 100, 4


class _Trail:
    """What one weight has been seen to do since the last step."""

    def __init__(self, master: Master) -> None:
        self.sums = master.sums if master.sums is not None else column_sums(_recorded(master))
        # For each move, this has how far the farthest element then was from the record.
        self.distances: list[Tensor] = []


class Perturbations:
    def __init__(self) -> None:
        # These weights are looked at for so many more steps, and the others only in an audit.
        self.watched: dict[Master, int] = {}
        self._trails: dict[Master, _Trail] = {}
        self._looks = 0

    def suspect(self, master: Master) -> None:
        self.watched[master] = max(_AFTER_WRITE, self.watched.get(master, 0))

    def look(self, masters: Sequence[Master], *, is_forward: bool) -> None:
        """The model is about to run, forward or backward."""
        self._looks += is_forward
        if self._looks <= _MOST_LOOKS or not is_forward:
            self._trails.update({master: _Trail(master) for master in masters if master not in self._trails})
            self._follow(masters)

    def _follow(self, masters: Sequence[Master]) -> None:
        sums = [column_sums(master.param.data) for master in masters]
        for index in have_moved(sums, [self._trails[master].sums for master in masters], if_not_finite=False):
            master, trail = masters[index], self._trails[masters[index]]
            distance = (master.param.data.float() - _recorded(master).float()).abs()
            trail.sums = sums[index]
            trail.distances.append(distance.masked_fill(distance * 0 != 0, 0).max())

    def clean_up(self) -> None:
        """Before a step: where a weight has moved more than once and is back within rounding, put it back exactly."""
        if self._trails:
            self._follow([master for master, trail in self._trails.items() if trail.distances])
        for master, trail in self._trails.items():
            if len(trail.distances) > 1:
                self.watched[master] = _AFTER_PERTURBATION
                _remove_residue(master.param.data, _recorded(master), trail.distances)
        self.watched = self.watched and {master: steps - 1 for master, steps in self.watched.items() if steps}
        self._looks = 0
        self.forget()

    def forget(self) -> None:
        """amp has itself changed the weights or their layout."""
        self._trails = {}


def _remove_residue(weight: Tensor, recorded: Tensor, distances: list[Tensor]) -> None:
    now, before = weight.float(), recorded.float()
    # Each move rounds by at most half a unit in the last place of where it ends. A zero was meant, as in pruning.
    rounding = len(distances) * torch.finfo(weight.dtype).eps / 2 * (before.abs() + torch.stack(distances).max())
    is_residue = ((now - before).abs() <= rounding) & (now != 0) & (now != before) & (rounding < math.inf)
    # Rounding goes both ways. Changes that mostly go one way, as those of a slight decay do, are a write.
    count, grown = torch.stack([is_residue.sum(), (is_residue & (now.abs() > before.abs())).sum()]).tolist()
    excess = abs(2 * grown - count)
    if not (excess > max(4 * count**0.5, count / 4) or excess >= 0.9 * weight.numel()):
        weight.copy_(torch.where(is_residue, recorded, weight))


def _recorded(master: Master) -> Tensor:
    return master.rounded() if master.snapshot is None else master.snapshot
