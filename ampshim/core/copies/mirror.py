"""Keeping one optimizer's masters and the model's weights equal, in few launches, whichever of them is written."""

from __future__ import annotations

import operator
import threading
from typing import Sequence

import torch
from torch import Tensor

from ..base.compat import TORCH, copy_each, is_capturing, never_compiled
from ..base.messages import warn_once
from ..base.weak import WeakList
from .masters import Layout, Master, flat_buffer
from .perturbations import Perturbations
from .records import any_true, bookkeeping, column_sums, differs, has_moved, have_moved
from .signals import IS_CHEAP, Signal

# An optimizer with up to this many weights compares all of them on the device, with no sync, for 10 bytes each.
# For a larger one that would cost too much memory and time, so it reads the verdict on its large tensors back.
_MOST_FLAT = 2**22
_version, _is_shared = operator.attrgetter("value._version"), operator.attrgetter("shared")
_mirrors: WeakList[Mirror] = WeakList()
# One thread may run a model while another steps, and DataParallel runs replicas on several.
_lock = threading.RLock()


class _Flat:
    """Masters of one device and dtype, which flat buffers let a few ops compare all at once."""

    def __init__(self, masters: list[Master]) -> None:
        self.masters, self.layouts = masters, [master.layout for master in masters]
        self.params, self.values = [master.param for master in masters], [master.value for master in masters]
        narrow = self.layouts[0].weight_dtype
        self.weights, self.weight_views = flat_buffer(self.layouts, narrow)
        self.snapshots, self.snapshot_views = flat_buffer(self.layouts, narrow)
        self.wide, self.wide_views = flat_buffer(self.layouts, torch.float32)
        self.signal = Signal(self.layouts[0].device) if IS_CHEAP else None

    def compare(self) -> tuple[Tensor, Tensor, Tensor]:
        """Fill the buffers. Returns where the weights were written, where they are apart, and the rounded masters."""
        held = [master.snapshot for master in self.masters]
        # A snapshot lies in the buffer of the optimizer that compared it last.
        if not all(map(operator.is_, held, self.snapshot_views)):
            copy_each(self.snapshot_views, [snapshot for snapshot in held if snapshot is not None])
            for master, view in zip(self.masters, self.snapshot_views):
                master.snapshot = view
        copy_each(self.weight_views, self.params)
        copy_each(self.wide_views, self.values)
        rounded = self.wide.to(self.weights.dtype)
        apart = differs(self.weights, rounded)
        return differs(self.weights, self.snapshots) & apart, apart, rounded

    def conflict(self) -> Tensor:
        written, _, rounded = self.compare()
        return written & differs(rounded, self.snapshots)

    def take(self, *, signals: bool) -> None:
        written, apart, _ = self.compare()
        if signals and self.signal is not None:
            self.signal.post(apart.any())
        if TORCH >= (1, 12):
            torch.where(written, self.weights.float(), self.wide, out=self.wide)
        else:
            self.wide.copy_(torch.where(written, self.weights.float(), self.wide))
        copy_each(self.values, self.wide_views)
        self.snapshots.copy_(self.weights)

    def give(self) -> None:
        written, _, rounded = self.compare()
        self.weights.copy_(torch.where(written, self.weights, rounded))
        copy_each([param.data for param in self.params], self.weight_views)
        self.snapshots.copy_(rounded)


class Mirror:
    """Does for many masters what `Master.take` and `Master.give` do for one, and knows when a `give` is due."""

    def __init__(self) -> None:
        self.masters: Sequence[Master] = ()
        self._layouts: list[Layout] = []
        self._flats: list[_Flat] = []
        self._large: list[Master] = []
        self._versions = 0
        self._perturbations = Perturbations()
        # While the optimizer is audited, syncs are spent on finding out whether the script writes to its masters.
        self.audited = True
        self._is_written_to = False
        # Since the masters were last passed on, the script has asked for them, or a pass or a step has ended.
        self.handed_out = self.had_chance = False
        _mirrors.add(self)

    def hold(self, masters: Sequence[Master]) -> None:
        self.masters, self._layouts, self._flats, self._large = masters, [], [], []
        self._versions, self._perturbations = self._count_writes(), Perturbations()
        # A snapshot that is made later could not tell a write to the weight from one to its master.
        with bookkeeping():
            self._arrange()

    def _count_writes(self) -> int:
        return sum(map(_version, self.masters))

    def follow(self) -> None:
        """Bring the masters in line with any weight that has moved."""
        for master in self.masters:
            param = master.param
            if (param.data_ptr(), param.shape, param.stride()) != master.place:
                layout = master.layout
                with bookkeeping():
                    master.follow()
                if master.layout is not layout:
                    self._perturbations.forget()

    def audit(self, is_due: bool) -> None:
        """Each audit finds out anew whether the script writes to its masters, as one may do only when it resumes."""
        if is_due and not self.audited:
            self._is_written_to = False
        self.audited = is_due

    def before_running(self, *, is_forward: bool) -> None:
        """The model is about to run, forward or backward, and the script may have perturbed its weights for that."""
        if self.audited or self._perturbations.watched:
            self._look(is_forward)

    @never_compiled
    def _look(self, is_forward: bool) -> None:
        with bookkeeping(), _lock:
            self.follow()
            masters = self.masters if self.audited else list(self._perturbations.watched)
            self._perturbations.look(masters, is_forward=is_forward)

    def _arrange(self) -> None:
        self.follow()
        layouts = [master.layout for master in self.masters]
        if layouts == self._layouts:
            return
        kinds: dict[object, list[Master]] = {}
        all_flat = sum(layout.length for layout in layouts) <= _MOST_FLAT
        for master in self.masters:
            if all_flat:
                master.keep_snapshot()
            if all_flat and not master.shared:
                master.sums = None
            if master.sums is None:
                kinds.setdefault((master.layout.device, master.layout.weight_dtype), []).append(master)
        self._layouts, self._flats = layouts, list(map(_Flat, kinds.values()))
        self._large = [master for master in self.masters if master.sums is not None]

    def _written_large(self) -> list[Master]:
        recorded = [(master, master.sums) for master in self._large if master.sums is not None]
        sums = [column_sums(master.param.data) for master, _ in recorded]
        moved = have_moved(sums, [before for _, before in recorded], if_not_finite=True)
        return [recorded[index][0] for index in moved]

    def _look_for_writes(self, written: list[Master], *, is_suspected: bool) -> None:
        """Find out whether the script writes to the masters. If so, sums cannot tell whose a change is."""
        if is_suspected and not self._is_written_to:
            masks = [differs(flat.compare()[2], flat.snapshots) for flat in self._flats]
            masks += [has_moved(each.rounded(), each.sums) for each in self._large if each.sums is not None]
            self._is_written_to = any_true(masks)
        flats = self._flats if self._is_written_to else []
        _tell_of_conflicts([each.conflict() for each in flats] + [master.conflict() for master in written])
        for master in self._large if self._is_written_to else ():
            master.keep_snapshot()

    @never_compiled
    def take(self, *, in_step: bool = False) -> None:
        """Take over what was written to the weights. A change to the masters `in_step` is the optimizer's own."""
        with bookkeeping(), _lock:
            self._arrange()
            self._perturbations.clean_up()
            written = self._written_large() if self._large else []
            if not in_step:
                self._look_for_writes(written, is_suspected=self.audited)
            for flat in self._flats:
                flat.take(signals=not in_step)
            for master in written:
                master.take()
                self._perturbations.suspect(master)

    @never_compiled
    def give(self, *, in_step: bool = False) -> None:
        """Pass on what was written to the masters."""
        with bookkeeping(), _lock:
            self._arrange()
            written = self._written_large()
            if not in_step:
                self._look_for_writes(written, is_suspected=True)
            if in_step or self._is_written_to or self._count_writes() != self._versions:
                self._perturbations.forget()
            for flat in self._flats:
                flat.give()
            for master in written:
                master.give()
            self._overwrite([master for master in self._large if master not in written])
            self._versions, self.handed_out, self.had_chance = self._count_writes(), False, False

    @never_compiled
    def overwrite(self) -> None:
        """After a step: round the masters into the weights."""
        with bookkeeping(), _lock:
            self._overwrite(self.masters)
            self._perturbations.forget()
            # Another optimizer of the same weights must not take this step for a script's doing.
            for mirror in _mirrors.alive() if any(map(_is_shared, self.masters)) else ():
                if mirror is not self and not set(mirror.masters).isdisjoint(self.masters):
                    mirror._perturbations.forget()
                    mirror._versions = mirror._count_writes()
        self._versions, self.handed_out, self.had_chance = self._count_writes(), False, True

    @staticmethod
    def _overwrite(masters: Sequence[Master]) -> None:
        # The weights keep their versions, as in apex: scripts step one network between another's forward and backward.
        # CUDA's foreach kernels raise the version of whatever they write, so they are given aliases with their own.
        targets, sources = [master.param.data for master in masters], [master.value for master in masters]
        for master in masters:
            if master.snapshot is not None:
                targets.append(master.snapshot)
                sources.append(master.value)
        copy_each(targets, sources)
        for master, weight in zip(masters, targets):
            if master.sums is not None:
                master.sums = column_sums(weight)

    def has_heard_of_a_write(self) -> bool:
        """Whether a recent step found the two copies apart. On a GPU, the answer comes a step or so late."""
        return True in [flat.signal.is_raised() for flat in self._flats if flat.signal is not None]

    def before_forward(self, mode_changed: bool) -> None:
        suspected = self._is_written_to or (self.had_chance and self.audited)
        if suspected or mode_changed or self.handed_out or self._count_writes() != self._versions:
            self.give()
        self.before_running(is_forward=True)


def _tell_of_conflicts(masks: list[Tensor]) -> None:
    if any_true(masks):
        warn_once(
            "a weight and its master were both written, with no forward pass or step in between, and the write to the "
            "master is lost. Write only to the model, or only to amp.master_params(optimizer)."
        )


def before_forward(*, mode_changed: bool) -> None:
    """A model is about to run. Scripts swap averaged weights in and out when they switch it to eval() and back."""
    for mirror in _mirrors.alive():
        if mirror.masters and not is_capturing():
            mirror.before_forward(mode_changed)
