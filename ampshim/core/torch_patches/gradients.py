"""What a script does to gradients through torch, outside `scale_loss`: clips, plain passes and other optimizers."""

from __future__ import annotations

import inspect
import weakref
from typing import Any, Iterable

import torch
from torch import Tensor

from ...patching import Args, Function, Kwargs, Patches
from ..base.compat import in_backward, is_as_marked, is_compiling
from ..base.messages import warn_once
from ..base.protocols import Optimizer
from ..copies.masters import by_weight, find
from ..training import auditing
from ..training.attaching import cycle_of
from ..training.cycle import SCALED_PHASES, Cycle, all_cycles
from ..training.weights import Weights

# These optimizers have stepped without amp ever being given them. Their cycles only collect stray gradients.
_unattached: weakref.WeakKeyDictionary[Optimizer, Cycle] = weakref.WeakKeyDictionary()
# This has an item for each call of backward() that is under way. A checkpoint makes one inside another.
_calls: list[None] = []


def patch_clips(patches: Patches) -> None:
    """The bodies are replaced, since scripts import these functions by name."""
    utils: Any = torch.nn.utils
    # From torch 2.6 on, clip_grad_norm_ is made of two functions that are public themselves.
    for function in (getattr(utils, "clip_grads_with_norm_", utils.clip_grad_norm_), utils.clip_grad_value_):
        patches.wrap_body(inspect.unwrap(function), _clip)
    if hasattr(utils, "get_total_norm"):
        patches.wrap_body(inspect.unwrap(utils.get_total_norm), _total_norm)


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _clip(call: Function, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
    scaled = [] if is_compiling() else [cycle for cycle in all_cycles() if cycle.phase in SCALED_PHASES]
    if is_compiling() or not (scaled or by_weight):
        return call(parameters, *args, **kwargs)
    given = _listed(parameters)
    waiting = {id(master.value) for cycle in scaled for master in cycle.weights.masters}
    waiting.update(id(param) for cycle in scaled if cycle.is_scaled for param in cycle.weights.in_model())
    if not waiting.isdisjoint(map(id, given)):
        warn_once(
            "gradients were clipped while they still carried the loss scale, so the limit is not what it is in fp32. "
            "Clip after the last `with amp.scale_loss` block before the step, which must not have delay_unscale."
        )
    return call([param if id(param) in waiting else _with_true_grad(param) for param in given], *args, **kwargs)


def _total_norm(call: Function, tensors: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or not by_weight:
        return call(tensors, *args, **kwargs)
    found = [reference() for reference in by_weight.valuerefs()]
    weight_of = {id(master.param.grad): master.param for master in found if master is not None}
    true = [_with_true_grad(weight_of[id(each)]).grad if id(each) in weight_of else each for each in _listed(tensors)]
    return call(true, *args, **kwargs)


def _with_true_grad(param: Tensor) -> Tensor:
    """The weight, or a tensor in its place whose gradient is unscaled."""
    master, grad = find(param), param.grad
    if master is None or grad is None:
        return param
    if master.has_new_grad and master.value.grad is not None:
        return master.value
    if not is_as_marked(grad, master.grad_mark) or master.zeroed:
        return param
    # The step has used the master's gradient up, so all that is left to ask for is the norm.
    stand_in = master.value.detach()
    stand_in.grad = grad.float() / master.grad_scale
    return stand_in


def backward(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    """A plain pass that adds to gradients which carry the loss scale would be divided by that scale with them."""
    roots = args[0] if args else kwargs.get("tensors")
    cycles = [] if _calls else all_cycles()
    for cycle in cycles:
        if id(roots) in map(id, cycle.scaled_losses):
            return _counted(call, args, kwargs)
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
    if cycle_of(optimizer) is not None:
        if _unattached:
            _unattached.pop(optimizer, None)
    elif optimizer in _unattached:
        _unattached[optimizer].auditor.before_step()
    else:
        _unattached[optimizer] = Cycle(Weights(optimizer))
