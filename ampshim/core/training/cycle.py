"""The cycle that one optimizer's gradients go round. docs/development.md has a picture of it."""

from __future__ import annotations

import enum
from typing import Sequence

from torch import Tensor

from ..base.compat import Mark, is_as_marked, is_marked, mark, untracked
from ..base.messages import warn_once
from ..base.protocols import Scale
from ..base.state import thread
from ..base.weak import WeakList
from ..copies.masters import Master
from . import accumulation, auditing, ranks
from .scalers import HostScaler, Scaler, Uncounted
from .unscaling import OverflowCheck, is_one, unscale
from .weights import Weights

_cycles: WeakList[Cycle] = WeakList()


def all_cycles() -> list[Cycle]:
    return [cycle for cycle in _cycles.alive() if cycle.weights.find_optimizer() is not None]


class Phase(enum.Enum):
    """What the gradients hold."""

    EMPTY = "nothing that a scale_loss block has added since the last step"
    IN_BLOCK = "a scaled pass is under way"
    SCALED = "a pass has ended, and its gradients still carry the scale"
    UNREDUCED = "only the 16-bit gradients carry the scale, because DDP has yet to reduce them"
    UNSCALED = "the true gradients"


class Verdict(enum.Enum):
    """Whether the next step may use the gradients."""

    CLEAN = "yes"
    UNCHECKED = "they may hold an overflow that no check has seen"
    OVERFLOW = "no, so the step is skipped"
    ON_DEVICE = "a flag on the device says so, and the optimizer's kernel reads it"


# In these phases, some gradients carry the scale.
SCALED_PHASES = (Phase.IN_BLOCK, Phase.SCALED, Phase.UNREDUCED)


class Cycle:
    """Owns an optimizer's phase and verdict. Other code reads the attributes, and only these methods write them."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.auditor = weights, auditing.Auditor()
        self.phase, self.verdict = Phase.EMPTY, Verdict.CLEAN
        # The last step that ran had exactly one pass. This many passes had come before it ended.
        self.took_one_pass, self._passes_at_step = False, 0
        # These are the scale and the scaler of the last pass, and the scaler of the last pass that overflowed.
        self.scale: Scale = 1.0
        self.scaler: HostScaler | None = None
        self.overflowed: HostScaler | None = None
        self._flag: Tensor | None = None
        # The last pass unscales these weights' gradients, and adds back the earlier ones that it set aside.
        self._direct: Sequence[Tensor] = ()
        self._masters: Sequence[Master] = ()
        self._aside: accumulation.SetAside = []
        self.passes = 0
        # These are the losses that the block under way, and any inside it, have handed to the script.
        self.scaled_losses: list[Tensor] = []
        # These open blocks, its own and others', may add scaled gradients to its weights.
        self.blocks: list[auditing.Block] = []
        # The optimizers of one pass share this list of the verdicts that have moved the scale.
        self._counted: list[bool] = []
        _cycles.add(self)

    def claim(self) -> None:
        """The calling thread trains with this optimizer now."""
        self.weights.mirror.thread = thread.number

    @property
    def is_on_this_thread(self) -> bool:
        return self.weights.mirror.thread == thread.number

    @staticmethod
    def in_reach(cycles: Sequence[Cycle], losses: object) -> list[Cycle]:
        """Those whose gradients a pass may read: this thread's, and any other's that the pass writes anyway.

        Python crashes if one thread reads a `.grad` while another sets it to None.
        """
        others = [cycle for cycle in cycles if not cycle.is_on_this_thread]
        if not others:
            return list(cycles)
        leaves = auditing.leaves_of(losses)
        return [
            each for each in cycles if each not in others or not leaves.isdisjoint(map(id, each.weights.in_model()))
        ]

    @property
    def stepping(self) -> bool:
        """A closure runs whole passes inside a step, so being in a step is independent of the phase."""
        return self.weights.mirror.is_in_step

    @property
    def has_scale(self) -> bool:
        """Whether the last pass had a scale other than 1."""
        return not is_one(self.scale)

    @property
    def is_scaled(self) -> bool:
        return self.phase in SCALED_PHASES and self.has_scale

    @staticmethod
    def outside(group: Sequence[Cycle]) -> list[Cycle]:
        return [cycle for cycle in all_cycles() if cycle not in group] if len(_cycles.references) > len(group) else []

    @staticmethod
    def sharing(group: Sequence[Cycle], among: Sequence[Cycle]) -> list[Cycle]:
        """Those cycles that train one of the group's weights too."""
        own = {id(param) for cycle in group for param in cycle.weights.in_model()} if among else set()
        return [cycle for cycle in among if not own.isdisjoint(map(id, cycle.weights.in_model()))]

    def _unscaled_by_its_pass(self) -> list[Tensor]:
        return [*self._direct, *[master.param for master in self._masters]]

    def watch(self) -> None:
        """No open block would unscale what its passes add from now on."""
        if self.blocks and self.phase not in SCALED_PHASES and not self.auditor.is_watching:
            self.auditor.watch(self._unscaled_by_its_pass() if self.scaled_losses else self.weights.in_model())

    def note_strays(self, *, if_reached: bool = True) -> None:
        """Note what the open blocks have added since `watch`. Unless `if_reached`, any change counts as theirs."""
        scaler = self.auditor.note_strays(self.weights, self.blocks, if_reached=if_reached)
        self.scaler = self.scaler or scaler

    def _pending_for(self, user: Cycle) -> list[tuple[Tensor, Mark | None]]:
        """Weights whose gradients this optimizer's pass has left unfit for the other's step, unless as marked."""
        if self.phase is not Phase.IN_BLOCK and self.phase is not Phase.SCALED:
            return self.auditor.late(is_in_block=bool(self.scaled_losses))
        # With no scale, all that is missing is on the masters. An optimizer with no pass of its own fetches that.
        if not self.has_scale:
            return [] if user.phase is Phase.EMPTY else [(master.param, None) for master in self._masters]
        return [(param, None) for param in self._unscaled_by_its_pass()]

    def shares_pending_gradients(self) -> bool:
        """Whether a step now would use gradients that it is another optimizer's part to unscale."""
        pending = [each for cycle in Cycle.outside([self]) for each in cycle._pending_for(self)]
        own = set(map(id, self.weights.in_model())) if pending else ()
        held = [(param.grad, marked) for param, marked in pending if id(param) in own]
        grads = [grad for grad, marked in held if grad is not None and not is_as_marked(grad, marked)]
        return bool(grads) and auditing.any_nonzero(grads)

    @staticmethod
    def _delayed_sharers(group: Sequence[Cycle]) -> list[Cycle]:
        """Other optimizers that have left their scale on the gradient of a weight that the group is about to use."""
        return Cycle.sharing(group, [cycle for cycle in Cycle.outside(group) if cycle.phase is Phase.SCALED])

    @staticmethod
    def _doubt_sharers(group: Sequence[Cycle]) -> None:
        for cycle in Cycle.sharing(group, Cycle.outside(group)):
            cycle.doubt(group[0].scaler)

    @staticmethod
    def open(group: Sequence[Cycle], scaler: HostScaler, scale: Scale, *, delayed: bool) -> None:
        """Get some optimizers ready for a pass whose gradients carry `scale`. The first to list a weight sees to it."""
        taken: set[int] | None = set() if len(group) > 1 else None
        shares = [(cycle, *cycle.weights.for_pass(taken)) for cycle in group]
        for cycle in Cycle._delayed_sharers(group) if len(_cycles.references) > 1 else ():
            cycle.unscale(None)
            Cycle._doubt_sharers([cycle])
        for cycle, direct, masters in shares:
            cycle.claim()
            if cycle.blocks:
                cycle.note_strays()
            if cycle._flag is not None:
                cycle.read_flag()
            # Where no gradient is left, none can hide an overflow.
            if (cycle.phase, cycle.verdict) == (Phase.EMPTY, Verdict.UNCHECKED):
                if all(tensor.grad is None for tensor in cycle.weights.updated()):
                    cycle.verdict = Verdict.CLEAN
            # Another optimizer may be taking over weights whose gradients still carry this one's scale.
            if cycle.phase in SCALED_PHASES and len(direct) + len(masters) != len(cycle._direct) + len(cycle._masters):
                cycle.unscale(None)
        counted: list[bool] = []
        for cycle, direct, masters in shares:
            carried = cycle.scale if cycle.phase in SCALED_PHASES else None
            replaced = masters if carried is None else ()
            if (replaced or cycle.auditor.strays) and cycle.auditor.before_pass(direct, replaced):
                cycle.doubt(scaler)
            if masters:
                accumulation.prepare_masters(masters, carried, scale)
            if direct:
                cycle._aside += accumulation.prepare_direct(
                    direct,
                    None if cycle.phase is Phase.UNREDUCED else carried,
                    scale,
                    delayed=delayed,
                    overflowed=cycle.verdict is Verdict.OVERFLOW,
                )
            cycle.phase, cycle.scale, cycle.scaler = Phase.IN_BLOCK, scale, scaler
            cycle._direct, cycle._masters, cycle._counted, cycle.passes = direct, masters, counted, cycle.passes + 1

    def close(self) -> None:
        """The pass has ended. If a step ran inside it, its gradients are already used up."""
        self.scaled_losses, self.weights.mirror.had_chance = [], True
        if self.phase is Phase.IN_BLOCK:
            self.phase = Phase.SCALED

    def discard(self) -> None:
        """`zero_grad` discards the gradients that were set aside, too."""
        self._aside, self.auditor.strays = [], []

    def doubt(self, scaler: HostScaler | None) -> None:
        """Another optimizer's pass, with this scaler, may have left an overflow in the gradients."""
        self.read_flag()
        self.scaler = self.scaler or scaler
        if self.verdict is Verdict.CLEAN:
            self.verdict = Verdict.UNCHECKED

    def unscale(self, check: OverflowCheck | None, *, reduced: bool = True) -> None:
        """Unscale whatever carries the scale, and show `check` all that no check has seen."""
        if self.phase in SCALED_PHASES:
            if self._direct and self.phase is not Phase.UNREDUCED:
                accumulation.unscale_direct(self._direct, self.scale, check, self._aside)
            if self._masters and reduced:
                accumulation.add_to_masters(self._masters, self.scale, check)
                self.auditor.after_pass(self._masters)
            self.phase, self._aside = Phase.UNREDUCED if self._masters and not reduced else Phase.UNSCALED, []
        if check is not None and self.verdict is Verdict.UNCHECKED:
            with untracked():
                unscale([tensor.grad for tensor in self.weights.updated()], 1.0, check)
        if self.verdict is not Verdict.OVERFLOW:
            self.verdict = Verdict.UNCHECKED if check is None else Verdict.CLEAN

    @staticmethod
    def settle(group: Sequence[Cycle], scaler: Scaler, loss: Tensor | None = None, *, counts: bool = True) -> None:
        """Check and unscale the gradients of one pass, update the scale, and give each cycle its verdict.

        Unless the pass `counts`, only an overflow changes the scaler. Optimizers that settle one pass apart, each at
        its step, count it once and lower the scale once.
        """
        counted = group[0]._counted if group and type(scaler) is not Uncounted else []
        check = scaler.new_check()
        for cycle in group:
            cycle.unscale(check)
        if check is not None and ranks.sharded:
            ranks.agree(check, [cycle.weights for cycle in group])
        counts = counts and not counted
        found: bool | Tensor = not counts and check is not None and check.found()
        if counts or (found and True not in counted):
            found = scaler.update(check, loss)
            counted.append(found is True)
        for cycle in group:
            if isinstance(found, Tensor):
                cycle.verdict, cycle._flag = Verdict.ON_DEVICE, found
            elif found:
                cycle.verdict, cycle.overflowed = Verdict.OVERFLOW, cycle.scaler
        if found is True and group:
            Cycle._doubt_sharers(group)

    def complete(self) -> None:
        """Do what `scale_loss` was told to put off, so that no step sees scaled or unchecked gradients."""
        left_out = self.auditor.left_out()
        if self.blocks:
            self.note_strays()
        if len(_cycles.references) > 1:
            for cycle in Cycle._delayed_sharers([self]):
                assert cycle.scaler is not None
                Cycle.settle([cycle], cycle.scaler)
            if self.shares_pending_gradients():
                warn_once(auditing.SHARED)
        strays = self.auditor.before_step() if self.auditor.strays else []
        if strays:
            self.doubt(None)
        accumulation.drop_kept(self.weights.masters)
        if self.phase is Phase.EMPTY:
            # Other strays may come from a plain pass inside a block, so the step uses them.
            self._take_plain(left_out if strays else [])
        elif self.phase is Phase.UNSCALED and self.weights.masters:
            self.auditor.check_edits(self.weights.masters, at_step=not strays)
            accumulation.drop_discarded(self.weights.masters)
        if self.scaler is None:
            return
        if self.phase is not Phase.EMPTY and self.phase is not Phase.UNSCALED:
            Cycle.settle([self], self.scaler)
        elif self.verdict is Verdict.UNCHECKED and self.scaler.source.dynamic:
            # After delay_overflow_check, the script may have counted the pass itself.
            Cycle.settle([self], Uncounted() if self.phase is Phase.EMPTY else self.scaler, counts=False)

    def plain_among(self, masters: Sequence[Master]) -> list[Master]:
        """Those that will get their weights' plain gradients at the step, and lack them until then."""
        strays = set(map(id, self.auditor.strays))
        return [each for each in masters if accumulation.has_plain_grad(each) and id(each.param) not in strays]

    def note_asking(self) -> None:
        """The script has asked for the masters, and may mean to read or edit their gradients."""
        if self.phase is not Phase.EMPTY or not self.is_on_this_thread:
            return
        plain = [each for each in self.plain_among(self.weights.masters) if not each.has_grad_as_pass_left_it()]
        grads = [each.param.grad for each in plain if each.param.grad is not None]
        if grads and auditing.any_nonzero(grads):
            for master, grad in zip(plain, grads):
                master.unseen = mark(grad)

    def _take_plain(self, strays: Sequence[Tensor]) -> None:
        """No block has run for this step, so the model's gradients may come from a plain `backward()`."""
        left_out, plain = set(map(id, strays)), []
        for master in self.weights.masters:
            if master.param.grad is None or id(master.param) in left_out:
                continue
            if accumulation.has_plain_grad(master):
                master.value.grad = None
                plain.append(master)
                if is_marked(master.param.grad, master.unseen):
                    warn_once(auditing.UNSEEN)
                master.unseen = None
            elif master.zeroed:
                # The script may have written to the zeros of either copy, through `.data`.
                plain.append(master)
            elif master.value.grad is None:
                warn_once(auditing.LEFT_OUT)
            elif master.shared and master.is_outdated():
                warn_once(auditing.EDITED)
        accumulation.add_to_masters(plain, 1.0, None)
        accumulation.keep(plain)
        if plain:
            self.doubt(None)

    def read_flag(self) -> None:
        """Bring a verdict that is on the device to the host, at the cost of a sync."""
        if self._flag is not None:
            self.verdict = Verdict.OVERFLOW if self._flag.item() else Verdict.CLEAN
            self._flag, self.overflowed = None, self.scaler

    def retry(self) -> None:
        """Throw the gradients of an overflowed pass away, so that the pass can run again."""
        self.verdict = Verdict.CLEAN
        for tensor in self.weights.updated():
            tensor.grad = None

    def enter_step(self) -> Tensor | None:
        """Returns the flag, if the verdict is on the device. From here on, that is the optimizer's business."""
        flag, self._flag, self.weights.mirror.is_in_step = self._flag, None, True
        if flag is not None:
            self.verdict = Verdict.CLEAN
        return flag

    def leave_step(self) -> None:
        self.weights.mirror.is_in_step = False

    def use_up(self, *, skipped: bool) -> None:
        """A step has run or been skipped. Either uses up the masters' gradients, as in apex."""
        if skipped:
            # If the script does not zero the gradients now, the next check must see the overflow that they hold.
            self.verdict = Verdict.UNCHECKED
        else:
            self.took_one_pass = self.passes == self._passes_at_step + 1
            mirror = self.weights.mirror
            self.auditor.count_step(is_called_for=bool(mirror.masters) and mirror.has_heard_of_a_write())
            mirror.audit(self.auditor.is_due)
        self._passes_at_step = self.passes
        if self.phase not in SCALED_PHASES:
            self.phase = Phase.EMPTY
        for master in self.weights.masters:
            # The gradient of a shared master waits for its other optimizer.
            if master.shared:
                accumulation.keep([master])
            else:
                master.value.grad = master.kept = None
            master.has_new_grad = False
        # After a step in its own block, the gradients are the script's to edit until the next pass.
        if self.blocks and (auditing.backward_calls or not self.scaled_losses):
            self.watch()
