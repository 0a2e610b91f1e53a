"""Telling the user of what a script does to gradients that cannot take effect as it would in fp32."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from torch import Tensor

from ..base.compat import Mark, is_as_marked, mark, never_compiled
from ..base.containers import tensors_in
from ..base.messages import warn_once
from ..base.state import thread
from ..copies.masters import Master
from ..copies.records import any_true, bookkeeping, column_sums, has_moved
from ..copies.signals import GradientRecord
from .scalers import HostScaler
from .weights import Weights

# Versions show most changes for free. Comparing values costs syncs, so that is done for an optimizer's first steps,
# and then once in this many. It is a prime, so that it meets what a script does only now and then.
_FIRST, _EVERY = 2, 97

EDITED = (
    "the model's own gradients were changed after amp.scale_loss, by an edit, a collective or another backward(). "
    "With master weights those are 16-bit copies that carry the loss scale, and the step does not use them. Change the "
    "gradients of amp.master_params(optimizer), and run each backward() on the loss that amp.scale_loss gives."
)
_DROPPED = (
    "the model's own gradients were not zeroed, and come from an earlier step or a backward() outside amp.scale_loss. "
    "With master weights they are dropped, and not added to. Call optimizer.zero_grad() if that is meant, and "
    "otherwise run each backward() inside `with amp.scale_loss(loss, optimizer)`."
)
LEFT_OUT = (
    "an optimizer's gradients come from a backward pass with no amp.scale_loss for this optimizer, so they are not "
    "unscaled and it cannot learn rightly. Zero them, or pass every optimizer that a loss trains: "
    "`with amp.scale_loss(loss, [first, second]) as scaled: scaled.backward()`."
)
LATE = (
    "an optimizer got gradients after a step inside amp.scale_loss, or from a backward() after the block, so they are "
    "not unscaled and it cannot learn rightly. Run all of backward() inside the block, and step after that."
)
SHARED = (
    "an optimizer has stepped with gradients that another optimizer of the same weights had yet to unscale, so it "
    "cannot learn rightly. Run all of backward() inside amp.scale_loss, and step both optimizers after the block."
)
UNSEEN = (
    "amp.master_params had no gradients from a plain backward() when the script asked for it, since those reach the "
    "masters only at the step. So any norm of them was wrong, and any edit is lost, unless a clip function of torch's "
    "made it. Run backward() inside `with amp.scale_loss(loss, optimizer)`, or use the gradients of model.parameters()."
)

# This has an item for each call of backward() that is under way. A checkpoint makes one inside another.
backward_calls: list[None] = []


class Block:
    """An open `scale_loss` block, as those optimizers see it whose gradients it may leave scaled."""

    # A pass has freed the scaled loss's graph, so no later one can use it.
    is_spent = False
    # A pass has started from another tensor, which may carry the scale all the same.
    has_other_pass = False

    def __init__(self, group: list[Weights], scaler: HostScaler, scaled: Tensor) -> None:
        self.group, self.scaler, self.scaled, self.thread = group, scaler, scaled, thread.number

    def may_reach(self, params: Sequence[Tensor]) -> bool:
        """Whether its passes may write to these weights. The script may have edited their gradients for other ends."""
        is_here = self.thread == thread.number
        if (is_here and self.has_other_pass) or not leaves_of(self.scaled).isdisjoint(map(id, params)):
            return True
        return is_here and any("Checkpoint" in type(node).__name__ for node in _nodes_of([self.scaled]))


class Auditor:
    """Looks after one optimizer's gradients."""

    def __init__(self) -> None:
        self.steps = 0
        self.is_due = True
        self._record = GradientRecord()
        self._last_called = -_EVERY
        # The weights in this list got scaled gradients from a pass that will not unscale them, for this cause.
        self.strays: list[Tensor] = []
        self._stray_marks: dict[int, Mark] = {}
        self._cause = LEFT_OUT
        self._watched: tuple[list[Tensor], list[Mark | None]] | None = None
        self._sums: list[tuple[Master, Mark | None, Tensor]] = []
        # The script zeroes gradients in a way that amp cannot see, or has been told. The next audit looks again.
        self._has_looked = False

    def count_step(self, *, is_called_for: bool) -> None:
        """A sign of a write calls for an audit at once, but not at every step of a script that always writes."""
        self.steps += 1
        if is_called_for and self.steps - self._last_called >= _EVERY:
            self._last_called = self.steps
        self.is_due = self.steps < _FIRST or self.steps % _EVERY == 0 or self.steps - self._last_called < _FIRST
        self._has_looked &= not self.is_due

    @property
    def is_watching(self) -> bool:
        return self._watched is not None

    def watch(self, params: list[Tensor]) -> None:
        self._watched = params, marks_of(params)

    def stop_watching(self) -> None:
        self._watched = None

    def note_strays(self, weights: Weights, blocks: Sequence[Block], *, if_reached: bool) -> HostScaler | None:
        """Stop watching. If one of these blocks may have changed the gradients, returns its scaler."""
        watched, self._watched = self._watched, None
        changed = changed_since(*watched) if watched else []
        blocks = [block for block in blocks if not if_reached or block.may_reach(changed)] if changed else []
        if not blocks:
            return None
        is_own = any(weights in block.group for block in blocks)
        others = [each for block in blocks if weights not in block.group for each in block.group]
        seen_to = {id(param) for each in others for param in each.in_model() + each.updated()}
        changed = [param for param in changed if id(param) not in seen_to]
        # With `[]` for its optimizers, the script unscales the gradients itself, but cannot bring them to the masters.
        if is_own or others or weights.keeps_masters:
            self._add_strays(changed, LATE if is_own else LEFT_OUT)
        return blocks[-1].scaler

    def _add_strays(self, params: Sequence[Tensor], cause: str) -> None:
        self._stray_marks, self._cause = self._stray_marks if self.strays else {}, cause
        self.strays += [param for param in params if id(param) not in self._stray_marks]
        self._stray_marks.update({id(param): mark(param.grad) for param in params if param.grad is not None})

    def forget_zeroed_strays(self, *, unless_as_left: bool = False) -> None:
        """With `unless_as_left`, any change that leaves a trace counts as zeroing."""
        held = [(each, each.grad) for each in self.strays if each.grad is not None]
        touched = [grad for each, grad in held if not is_as_marked(grad, self._stray_marks[id(each)])]
        gone = set(map(id, touched)) if unless_as_left or not any_nonzero(touched) else ()
        self.strays = [each for each, grad in held if id(grad) not in gone]
        self._stray_marks = {id(each): self._stray_marks[id(each)] for each in self.strays}

    @never_compiled
    def after_pass(self, masters: Sequence[Master]) -> None:
        with bookkeeping():
            self._record.keep(masters)
        if self.is_due:
            grads = [(master, master.param.grad) for master in masters]
            with bookkeeping():
                dense = [(master, grad) for master, grad in grads if grad is not None and not grad.is_sparse]
                self._sums = [(master, master.grad_mark, column_sums(grad)) for master, grad in dense]

    @never_compiled
    def check_edits(self, masters: Sequence[Master], *, at_step: bool = False) -> None:
        """The masters have gradients that wait for a step, and the model's own are about to be passed over."""
        sums, self._sums = self._sums, []
        for master in masters:
            grad = master.param.grad
            if grad is not None and (at_step or master.has_new_grad) and not is_as_marked(grad, master.grad_mark):
                return warn_once(EDITED)
        with bookkeeping():
            if self._record.has_heard_of_an_edit():
                warn_once(EDITED)
            elif sums:
                same = [(master.param.grad, then) for master, marked, then in sums if master.grad_mark is marked]
                if any_true([has_moved(grad, then) for grad, then in same if grad is not None]):
                    warn_once(EDITED)

    def before_pass(self, direct: Sequence[Tensor], masters: Sequence[Master]) -> bool:
        """Returns whether the gradients that the pass adds to may hold another pass's overflow."""
        self.check_edits(masters)
        dropped = [
            grad
            for master, grad in [(master, master.param.grad) for master in masters if not master.has_new_grad]
            if grad is not None and not (master.zeroed and is_as_marked(grad, master.grad_mark))
        ]
        kept = set(map(id, direct)) if self.strays else ()
        strays, self.strays = [each.grad for each in self.strays if id(each) in kept and each.grad is not None], []
        if (dropped or strays) and not self._has_looked:
            self._has_looked = True
            for grads, message in ((dropped, _DROPPED), (strays, self._cause)):
                if any_nonzero(grads):
                    warn_once(message)
                    self._has_looked = grads is dropped
        return bool(strays) and not self._has_looked

    def left_out(self) -> list[Tensor]:
        """The strays of passes that this optimizer had no part in."""
        return list(self.strays) if self._cause is LEFT_OUT else []

    def late(self, *, is_in_block: bool) -> list[tuple[Tensor, Mark | None]]:
        """The weights that got gradients after a step in their block, unless the gradient is still as marked.

        It reads no gradient, so any thread may ask.
        """
        watched = self._watched if is_in_block else None
        return [*zip(*watched or ()), *[(param, None) for param in self.strays if self._cause is LATE]]

    def before_step(self) -> list[Tensor]:
        """Returns the weights that still hold another pass's scaled gradients."""
        strays, self.strays = self.strays, []
        if not any_nonzero([param.grad for param in strays if param.grad is not None]):
            return []
        warn_once(self._cause)
        return strays


def any_nonzero(grads: Sequence[Tensor]) -> bool:
    with bookkeeping():
        return any_true([(grad._values() if grad.is_sparse else grad) != 0 for grad in grads])


def leaves_of(losses: object) -> set[int]:
    """The ids of the weights that a pass from these losses reaches. A reentrant checkpoint hides those inside it."""
    roots = tensors_in(losses)
    return {id(node.variable) for node in _nodes_of(roots) if hasattr(node, "variable")}.union(map(id, roots))


def sources_among(losses: Sequence[Tensor], roots: object) -> list[Tensor]:
    """The losses through which a pass from these roots goes."""
    nodes = set(_nodes_of(tensors_in(roots)))
    return [loss for loss in losses if loss.grad_fn in nodes]


def _nodes_of(roots: Sequence[Tensor]) -> Iterator[Any]:
    nodes: list[Any] = [root.grad_fn for root in roots]
    seen = {None}
    while nodes:
        node = nodes.pop()
        if node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
            yield node


def marks_of(params: Sequence[Tensor]) -> list[Mark | None]:
    return [None if grad is None else mark(grad) for grad in [param.grad for param in params]]


def changed_since(params: Sequence[Tensor], marks: Sequence[Mark | None]) -> list[Tensor]:
    """The weights that have a gradient other than the marked one."""
    return [each for each, then in zip(params, marks) if each.grad is not None and not is_as_marked(each.grad, then)]
