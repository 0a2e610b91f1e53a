"""Noticing what a script does beside `scale_loss`: plain backward passes, and optimizers that amp never got."""

from __future__ import annotations

import weakref

from torch import Tensor

from ...patching import Args, Function, Kwargs, Patches
from ..base.compat import TORCH, in_backward, is_as_marked, is_compiling
from ..base.messages import warn_once
from ..base.protocols import Optimizer
from ..base.state import thread
from ..casts import weight_cache
from ..copies.masters import by_weight, find
from ..training import auditing
from ..training.attaching import cycle_of
from ..training.cycle import SCALED_PHASES, Cycle, all_cycles
from ..training.weights import Weights

# These optimizers have stepped without amp ever being given them. Their cycles only collect stray gradients.
_unattached: weakref.WeakKeyDictionary[Optimizer, Cycle] = weakref.WeakKeyDictionary()


def backward(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    roots = args[0] if args else kwargs.get("tensors")
    cycles = [] if auditing.backward_calls else all_cycles()
    for cycle in cycles:
        if id(roots) in map(id, cycle.scaled_losses):
            for block in cycle.blocks:
                if block.scaled is roots:
                    block.is_spent = not any([*args[2:4], kwargs.get("retain_graph"), kwargs.get("create_graph")])
            resting = [each for each in cycles if each.blocks and each.phase not in SCALED_PHASES]
            for each in Cycle.in_reach(resting, roots) if resting else ():
                each.watch()
            return _counted(call, args, kwargs)
    if TORCH < (2, 3):
        weight_cache.refill()
    cycles = Cycle.in_reach([each for each in cycles if each.auditor.strays or each.blocks or each.is_scaled], roots)
    for cycle in cycles:
        just_noted = cycle.note_strays()
        if cycle.auditor.strays:
            cycle.auditor.forget_zeroed_strays(just_noted=just_noted)
        cycle.watch()
    cycles = [cycle for cycle in cycles if cycle.blocks or cycle.is_scaled]
    # A pass that is given its gradients is the second half of another, which may well be scaled.
    is_whole = (args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is None
    if not cycles or not is_whole or in_backward():
        return _counted(call, args, kwargs)
    return _maybe_plain(cycles, roots, call, args, kwargs)


def _maybe_plain(cycles: list[Cycle], roots: object, call: Function, args: Args, kwargs: Kwargs) -> object:
    """A plain pass leaves no strays. But if it adds to gradients that carry the scale, it is divided by that too."""
    params = [param for cycle in cycles if cycle.is_scaled for param in cycle.weights.in_model()]
    blocks = {block for cycle in cycles for block in cycle.blocks if block.thread == thread.number}
    losses = {loss for cycle in cycles for loss in cycle.scaled_losses} | {block.scaled for block in blocks}
    marks, is_plain = auditing.marks_of(params), True

    def take_as(plain: bool) -> None:
        nonlocal is_plain
        is_plain = plain
        for block in blocks:
            block.is_in_plain_pass = plain

    hooks = [loss.register_hook(lambda _: take_as(False)) for loss in losses if loss.requires_grad]
    take_as(True)
    try:
        result = _counted(call, args, kwargs)
        for cycle in cycles:
            cycle.note_strays()
        # Old torch adds to a gradient without raising its version.
        leaves = auditing.leaves_of(roots) if is_plain and TORCH < (1, 6) else set()
        if is_plain and (auditing.changed_since(params, marks) or not leaves.isdisjoint(map(id, params))):
            warn_once(
                "backward() ran on a loss that is not scaled, inside amp.scale_loss or after delay_unscale, so its "
                "gradients will be divided by the loss scale. Call backward() on the loss that amp.scale_loss gives."
            )
    finally:
        take_as(False)
        for hook in hooks:
            hook.remove()
    return result


def _counted(call: Function, args: Args, kwargs: Kwargs) -> object:
    auditing.backward_calls.append(None)
    try:
        return call(*args, **kwargs)
    finally:
        auditing.backward_calls.pop()


def watch_optimizers(patches: Patches) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    patches.on_undo(register_optimizer_step_pre_hook(_before_any_step).remove)
    patches.on_undo(_unattached.clear)


def _before_any_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    if is_compiling():
        return
    cycle = cycle_of(optimizer)
    if cycle is not None:
        # A wrapper may hold the step that this optimizer had before amp.
        cycle.weights.inner_steps += optimizer is cycle.weights.find_optimizer()
        if _unattached:
            _unattached.pop(optimizer, None)
        return
    cycle = _unattached.get(optimizer) or _unattached.setdefault(optimizer, Cycle(Weights(optimizer)))
    cycle.claim()
    cycle.note_strays()
    # amp does not see this optimizer's zero_grad.
    cycle.auditor.forget_zeroed_strays(unless_as_left=True)
    cycle.auditor.before_step()
    # A wrapper leaves the gradients to the optimizer inside it.
    if _shares_scaled_gradients(cycle) and not any(map(cycle_of, vars(optimizer).values())):
        warn_once(auditing.LEFT_OUT)


def _shares_scaled_gradients(cycle: Cycle) -> bool:
    """Whether its weights are another optimizer's too, which has yet to unscale them, or unscales only for masters."""
    scaled = {id(param) for each in all_cycles() if each.is_scaled for param in each.weights.in_model()}
    params = cycle.weights.in_model() if scaled or by_weight else []
    return any(id(param) in scaled or _is_left_scaled(param) for param in params if param.grad is not None)


def _is_left_scaled(param: Tensor) -> bool:
    master = find(param)
    if master is None or master.zeroed or param.grad is None or not is_as_marked(param.grad, master.grad_mark):
        return False
    return isinstance(master.grad_scale, Tensor) or master.grad_scale != 1
