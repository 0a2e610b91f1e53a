"""Keeping one optimizer's masters and the model's weights equal, in few launches, whichever of them is written."""

from __future__ import annotations

import operator
import threading
from typing import Sequence

from torch import Tensor

from ..base.compat import copy_each, is_capturing, never_compiled
from ..base.messages import warn_once
from ..base.state import thread
from ..base.weak import WeakList
from .flats import Flat
from .masters import Layout, Master
from .perturbations import Perturbations
from .records import any_true, bookkeeping, column_sums, has_moved, have_moved

# An optimizer with up to this many weights compares all of them on the device, with no sync, for 12 bytes each.
# For a larger one that would cost too much memory and time, so it reads the verdict on its large tensors back.
_MOST_FLAT = 2**22
_version, _given_version, _is_shared = map(operator.attrgetter, ("value._version", "given_version", "shared"))
_mirrors: WeakList[Mirror] = WeakList()
# One thread may run a model while another steps, and DataParallel runs replicas on several.
_lock = threading.RLock()

_MISSED = (
    "the model has run without a write to its master weights. That happens if it is compiled, if a part of it is "
    "called directly, or if the write comes between forward and backward or goes through `.data` of what "
    "optimizer.param_groups lists. Call optimizer._master_params_to_model_params() after such a write, or "
    "write to the model's own weights."
)


class Mirror:
    """Does for many masters what `Master.take` and `Master.give` do for one, and knows when a `give` is due."""

    # The optimizer's step is under way. Only its cycle writes this.
    is_in_step = False

    def __init__(self) -> None:
        self.masters: Sequence[Master] = ()
        self._layouts: list[Layout] = []
        self._flats: list[Flat] = []
        self._large: list[Master] = []
        self._perturbations = Perturbations()
        # While the optimizer is audited, syncs are spent on finding out whether the script writes to its masters.
        self.audited = True
        self._is_written_to = self._was_written_to = self._has_missed_a_write = False
        # Since the masters were last passed on, the script has asked for them, or a pass or a step has ended.
        self.handed_out = self.had_chance = False
        # The model's own forward has run since the last step. If it did not before that step, it is bypassed.
        self._has_run = self._is_bypassed = self._gave_early = False
        # This thread last trained with the optimizer.
        self.thread = thread.number
        _mirrors.add(self)

    def hold(self, masters: Sequence[Master]) -> None:
        with bookkeeping(), _lock:
            self._drop_flats()
            self.masters, self._large, self._perturbations = masters, [], Perturbations()
            # A snapshot that is made later could not tell a write to the weight from one to its master.
            self._arrange()

    def _drop_flats(self) -> None:
        if any(flat.has_untold_miss() for flat in self._flats):
            self._tell_of_miss()
        self._layouts, self._flats = [], []

    def _has_new_versions(self) -> bool:
        return list(map(_version, self.masters)) != list(map(_given_version, self.masters))

    def _may_lag(self) -> bool:
        """Whether there is cause to look for a write to the masters that the model has yet to get."""
        is_suspected = self.audited and (self.had_chance or self._was_written_to)
        return self.handed_out or is_suspected or self._has_new_versions()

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
            self._was_written_to, self._is_written_to = self._is_written_to, self._has_missed_a_write
        self.audited = is_due
        # This is called once for each step that is taken.
        self._is_bypassed, self._has_run = not self._has_run, False

    @never_compiled
    def before_pass(self) -> None:
        """The model has run forward, and is about to run backward. It should have had every write to the masters."""
        with bookkeeping(), _lock:
            self._arrange()
            looks = not self._has_missed_a_write and self._may_lag()
            flats = [flat for flat in self._flats if (looks or flat.signal is not None) and flat.may_have_missed()]
            masks = [flat.missed() for flat in flats]
            if looks and any_true(masks + [master.is_missed() for master in self._large]):
                self._tell_of_miss()
            if self.audited or self._perturbations.watched:
                self._look(is_forward=False)

    def _tell_of_miss(self) -> None:
        self._is_written_to = self._has_missed_a_write = True
        warn_once(_MISSED)

    @never_compiled
    def _look(self, *, is_forward: bool) -> None:
        """The script may have perturbed the weights for this run of the model."""
        with bookkeeping(), _lock:
            self.follow()
            masters = self.masters if self.audited else list(self._perturbations.watched)
            self._perturbations.look(masters, is_forward=is_forward)

    def _arrange(self) -> None:
        self.follow()
        layouts = [master.layout for master in self.masters]
        if layouts == self._layouts:
            return
        self._drop_flats()
        kinds: dict[object, list[Master]] = {}
        all_flat = sum(layout.length for layout in layouts) <= _MOST_FLAT
        for master in self.masters:
            if all_flat:
                master.keep_snapshot()
            if all_flat and not master.shared:
                master.sums = None
            if master.sums is None:
                kinds.setdefault((master.layout.device, master.layout.weight_dtype), []).append(master)
        self._layouts, self._flats = layouts, list(map(Flat, kinds.values()))
        self._large = [master for master in self.masters if master.sums is not None]

    def _written_large(self) -> list[Master]:
        recorded = [(master, master.sums) for master in self._large if master.sums is not None]
        sums = [column_sums(master.param.data) for master, _ in recorded]
        moved = have_moved(sums, [before for _, before in recorded], if_not_finite=True)
        return [recorded[index][0] for index in moved]

    def _gather(self, flats: list[Flat]) -> list[Master]:
        """Bring the flats' comparisons up to date. Returns the large weights that were written."""
        for flat in flats:
            flat.gather()
        return self._written_large() if self._large else []

    def _have_masters_moved(self) -> bool:
        large = [has_moved(each.rounded(), each.sums) for each in self._large if each.sums is not None]
        return any_true([flat.lag() for flat in self._flats] + large)

    def _look_for_writes(self, flats: list[Flat], written: list[Master], *, is_suspected: bool) -> None:
        """Find out whether the script writes to the masters. If so, sums cannot tell whose a change is."""
        gave_early, self._gave_early = self._gave_early, False
        if gave_early and (written or any_true([flat.written() for flat in flats])):
            warn_once(
                "a weight was written just after a loop over amp.master_params had changed it, so it has both changes. "
                "Write only to the model, or only to amp.master_params(optimizer)."
            )
        if is_suspected and not self._is_written_to:
            self._is_written_to = self._have_masters_moved()
        conflicts = [flat.conflict() for flat in flats] if self._is_written_to else []
        _tell_of_conflicts(conflicts + [master.conflict() for master in written])
        for master in self._large if self._is_written_to else ():
            master.keep_snapshot()

    @never_compiled
    def take(self, *, in_step: bool = False) -> None:
        """Take over what was written to the weights. A change to the masters `in_step` is the optimizer's own."""
        with bookkeeping(), _lock:
            self._arrange()
            self._perturbations.clean_up()
            # An audit looks at the masters too, so it gathers every flat.
            flats = [flat for flat in self._flats if self.audited or flat.may_have_news()]
            written = self._gather(flats)
            if not in_step:
                self._look_for_writes(flats, written, is_suspected=self.audited)
            for flat in flats:
                flat.take(signals=not in_step)
            for master in written:
                master.take()
                self._perturbations.suspect(master)

    @never_compiled
    def give(self, *, in_step: bool = False) -> None:
        """Pass on what was written to the masters."""
        with bookkeeping(), _lock:
            self._arrange()
            written = self._gather(self._flats)
            if not in_step:
                self._look_for_writes(self._flats, written, is_suspected=True)
            if in_step or self._is_written_to or self._has_new_versions():
                self._perturbations.forget()
            for flat in self._flats:
                flat.give()
            for master in written:
                master.give()
            self._overwrite([master for master in self._large if master not in written])
            self._note_given(had_chance=False)

    def _would_give(self) -> bool:
        with bookkeeping(), _lock:
            self._arrange()
            self._gather(self._flats)
            return self._have_masters_moved()

    @never_compiled
    def _give_as_guest(self) -> None:
        """The optimizer's own thread may be writing to the weights now, so they are touched only if they must be."""
        with _lock:
            # The step is asked about last. One that has moved the masters cannot end without the lock.
            if self._would_give() and not self.is_in_step:
                self.give()

    @never_compiled
    def give_if_bypassed(self) -> None:
        """Any other model waits for its forward, since the script may yet make the same change to the weights."""
        if self._is_bypassed:
            changes = self._would_give()
            self.give()
            self.handed_out, self._gave_early = True, changes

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
        self._note_given(had_chance=True)

    def _note_given(self, *, had_chance: bool) -> None:
        for master in self.masters:
            master.given_version = master.value._version
        self.handed_out, self.had_chance = False, had_chance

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
        """Whether a recent step found a weight written. On a GPU, the answer comes a step or so late."""
        heard = [flat.signal.read() for flat in self._flats if flat.signal is not None]
        if any(lagged for _, lagged in heard):
            self._tell_of_miss()
        return any(moved for moved, _ in heard)

    def before_forward(self, mode_changed: bool) -> None:
        self._has_run = True
        if mode_changed or self._is_written_to or self._may_lag():
            if self.thread == thread.number:
                self.give()
            else:
                self._give_as_guest()
        if self.audited or self._perturbations.watched:
            self._look(is_forward=True)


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
