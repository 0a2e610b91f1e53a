"""Noticing what a script does beside `scale_loss`: plain backward passes, and optimizers that amp never got."""

from __future__ import annotations

import weakref

from torch import Tensor

from ...patching import Args, Function, Kwargs, Patches
from ..base.compat import TORCH, in_backward, is_compiling
from ..base.messages import warn_once
from ..base.protocols import Optimizer
from ..casts import weight_cache
from ..training import auditing
from ..training.attaching import cycle_of
from ..training.cycle import Cycle, all_cycles
from ..training.weights import Weights

# These optimizers have stepped without amp ever being given them. Their cycles only collect stray gradients.
_unattached: weakref.WeakKeyDictionary[Optimizer, Cycle] = weakref.WeakKeyDictionary()
# This has an item for each call of backward() that is under way. A checkpoint makes one inside another.
_calls: list[None] = []


def backward(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    """A plain pass that adds to gradients which carry the loss scale would be divided by that scale with them."""
    roots = args[0] if args else kwargs.get("tensors")
    cycles = [] if _calls else all_cycles()
    for cycle in cycles:
        if id(roots) in map(id, cycle.scaled_losses):
            return _counted(call, args, kwargs)
    if TORCH < (2, 3):
        weight_cache.refill()
    cycles = Cycle.in_reach([cycle for cycle in cycles if cycle.auditor.strays or cycle.is_scaled], roots)
    for cycle in cycles:
        if cycle.auditor.strays:
            cycle.auditor.forget_zeroed_strays()
    cycles = [cycle for cycle in cycles if cycle.is_scaled]
    if not cycles or in_backward():
        return _counted(call, args, kwargs)
    params = [param for cycle in cycles for param in cycle.weights.in_model()]
    marks, losses = auditing.marks_of(params), [loss for cycle in cycles for loss in cycle.scaled_losses]
    reached: list[Tensor] = []
    hooks = [loss.register_hook(reached.append) for loss in losses if loss.requires_grad]
    try:
        result = _counted(call, args, kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    # A pass that is given its gradients is the second half of another, which may well be scaled.
    is_whole = (args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is None
    if is_whole and not reached and auditing.changed_since(params, marks):
        warn_once(
            "backward() ran on a loss that is not scaled, inside amp.scale_loss or after delay_unscale, so its "
            "gradients will be divided by the loss scale. Call backward() on the loss that amp.scale_loss gives."
        )
    return result


def _counted(call: Function, args: Args, kwargs: Kwargs) -> object:
    _calls.append(None)
    try:
        return call(*args, **kwargs)
    finally:
        _calls.pop()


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
    elif optimizer in _unattached:
        _unattached[optimizer].claim()
        # amp does not see this optimizer's zero_grad.
        _unattached[optimizer].auditor.forget_zeroed_strays(unless_as_left=True)
        _unattached[optimizer].auditor.before_step()
    else:
        _unattached[optimizer] = Cycle(Weights(optimizer))
