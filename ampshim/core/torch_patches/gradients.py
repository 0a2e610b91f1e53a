"""Noticing what a script does beside `scale_loss`: plain backward passes, and optimizers that amp never got."""

from __future__ import annotations

import weakref

from torch import Tensor

from ...patching import Args, Function, Kwargs, Patches
from ..base.compat import TORCH, in_backward, is_compiling
from ..base.containers import tensors_in
from ..base.messages import warn_once
from ..base.protocols import Optimizer
from ..base.state import thread
from ..casts import weight_cache
from ..copies.masters import by_weight, find
from ..training import auditing
from ..training.attaching import cycle_of
from ..training.cycle import SCALED_PHASES, Cycle, Phase, all_cycles
from ..training.unscaling import is_one
from ..training.weights import Weights

# These optimizers have stepped without amp ever being given them. Their cycles only collect stray gradients.
_unattached: weakref.WeakKeyDictionary[Optimizer, Cycle] = weakref.WeakKeyDictionary()
# A step from any other module may be a wrapper's, or may only average the weights.
_READ_GRADIENTS = ("torch.optim.", "apex.optimizers.", "ampshim.builtin.optimizers.")


def backward(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    roots = args[0] if args else kwargs.get("tensors")
    cycles = [] if auditing.backward_calls else all_cycles()
    scaled_for = [cycle.weights for cycle in cycles if id(roots) in map(id, cycle.scaled_losses)]
    for block in {block for cycle in cycles for block in cycle.blocks}:
        if block.scaled is roots:
            block.is_spent = not any([*args[2:4], kwargs.get("retain_graph"), kwargs.get("create_graph")])
        # A pass of other optimizers' block is that block's business.
        elif block.thread == thread.number and (not scaled_for or scaled_for[0] in block.group):
            block.has_other_pass = True
    exposed = [cycle for cycle in cycles if cycle.blocks and cycle.phase not in SCALED_PHASES]
    for cycle in Cycle.in_reach(exposed, roots):
        cycle.watch()
    if len(cycles) > 1:
        in_block = [cycle for cycle in cycles if cycle.phase is Phase.IN_BLOCK and cycle.is_on_this_thread]
        _check_scales(in_block, roots, args[5] if len(args) > 5 else kwargs.get("inputs"))
    return _counted(call, args, kwargs) if scaled_for else _maybe_plain(cycles, roots, call, args, kwargs)


def _check_scales(in_block: list[Cycle], roots: object, inputs: object) -> None:
    """Each open block will divide its weights' gradients by its own scale, whichever loss they came from."""
    for source in {id(cycle.scaler): cycle for cycle in in_block}.values():
        others = [cycle for cycle in in_block if not _has_same_scale(cycle, source)]
        reached = auditing.leaves_of(auditing.sources_among(source.scaled_losses, roots)) if others else set()
        if reached and inputs is not None:
            reached &= set(map(id, tensors_in(inputs)))
        if any(id(param) in reached for cycle in others for param in cycle.weights.in_model()):
            warn_once(
                "a scaled loss has reached the weights of another open amp.scale_loss, which has another loss scale, "
                "so their gradients are wrong. Put one block after the other, or give both the same loss_id."
            )


def _has_same_scale(first: Cycle, second: Cycle) -> bool:
    """To look at a scale that is on the device would be a sync."""
    if isinstance(first.scale, Tensor) or isinstance(second.scale, Tensor):
        return first.scaler is not None and second.scaler is not None and first.scaler.source is second.scaler.source
    return first.scale == second.scale


def _maybe_plain(cycles: list[Cycle], roots: object, call: Function, args: Args, kwargs: Kwargs) -> object:
    """A plain pass that adds to gradients which carry the loss scale would be divided by that scale with them."""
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
    if reached or (args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is not None:
        return result
    # Old torch adds to a gradient without raising its version.
    leaves = auditing.leaves_of(roots) if TORCH < (1, 6) else set()
    if auditing.changed_since(params, marks) or not leaves.isdisjoint(map(id, params)):
        warn_once(
            "backward() ran on a loss that is not scaled, inside amp.scale_loss or after delay_unscale, so its "
            "gradients will be divided by the loss scale. Call backward() on the loss that amp.scale_loss gives."
        )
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
    cycle.watch()
    module = str(getattr(type(optimizer).step, "__module__", ""))
    if module.startswith(_READ_GRADIENTS) and (
        cycle.shares_pending_gradients() or (by_weight and any(map(_is_left_scaled, cycle.weights.in_model())))
    ):
        warn_once(auditing.LEFT_OUT)


def _is_left_scaled(param: Tensor) -> bool:
    """Whether another optimizer has unscaled the weight's gradient for its master alone."""
    master = find(param)
    return master is not None and master.has_grad_as_pass_left_it() and not is_one(master.grad_scale)
