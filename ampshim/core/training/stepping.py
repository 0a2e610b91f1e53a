"""`optimizer.step()` under amp: skip it after an overflow, or run it and update the model from the masters."""

from __future__ import annotations

from typing import Any

import torch

from ...patching import Function
from ..base.compat import autocast_off
from ..base.messages import say, warn_once
from ..base.protocols import Closure, Optimizer
from ..base.state import Region, current, thread
from ..casts.regions import inside
from . import accumulation, masters, saved_copies
from .cycle import Cycle, Phase, Verdict, cycles

# A closure that still overflows after the scale has been halved this often is not finite at any scale.
_RETRIES = 40


class _Skipped(Exception):
    """Leaves an optimizer's step from inside its closure, before it has changed anything. It carries the loss."""


def step(cycle: Cycle, original: Function, *args: Any, **kwargs: Any) -> Any:
    # A wrapper's step calls that of the optimizer inside it, and the work is done once, for the wrapper.
    if cycle.stepping:
        return original(*args, **kwargs)
    weights = cycle.weights
    weights.refresh()
    if saved_copies.watched:
        saved_copies.release(weights.in_model())
    if weights.masters:
        masters.catch_up(weights.masters)
    if callable(kwargs.get("closure")):
        kwargs["closure"] = _supervise(cycle, kwargs["closure"])
    elif args and callable(args[0]):
        args = (_supervise(cycle, args[0]), *args[1:])
    else:
        _complete(cycle)
        if cycle.verdict is Verdict.ON_DEVICE and not _has_all_state(weights.optimizer):
            cycle.read_flag()
        if cycle.verdict is Verdict.OVERFLOW:
            return _skip(cycle)

    flag, region, attributes = cycle.enter_step(), thread.region, vars(weights.optimizer)
    try:
        if flag is not None:
            attributes.update(grad_scale=None, found_inf=flag)
        # An optimizer's own arithmetic is never cast.
        if current.level.is_o1 and region is Region.NORMAL:
            thread.region = Region.UNCAST
        with autocast_off(current.level.autocast):
            result = original(*args, **kwargs)
    except _Skipped as skipped:
        _skip(cycle)
        return skipped.args[0]
    finally:
        cycle.leave_step()
        thread.region = region
        if flag is not None:
            del attributes["grad_scale"], attributes["found_inf"]
    if weights.masters:
        masters.copy_to_model(weights.masters)
    cycle.use_up(skipped=False)
    return result


def _complete(cycle: Cycle) -> None:
    """Get the gradients ready for the step, whether they came through `scale_loss` or a plain `backward()`."""
    own = cycle.weights.masters
    cycle.complete()
    if cycle.phase is not Phase.EMPTY or all(each.param.grad is None or each.value.grad is not None for each in own):
        return
    # The model's gradients are known to be unscaled only if nothing has ever been scaled.
    if all(other.scaler is None for other in cycles):
        with torch.no_grad():
            accumulation.add_to_masters(own, 1.0, None)
    else:
        warn_once(
            "optimizer.step() was called with no amp.scale_loss for this optimizer since its last step, so its "
            "master weights have no gradients and stay as they are. Pass every optimizer that a loss trains: "
            "`with amp.scale_loss(loss, [first, second]) as scaled: scaled.backward()`."
        )


def _has_all_state(optimizer: Optimizer) -> bool:
    """Fused SGD leaves a new momentum buffer uninitialised if it skips the step that creates it."""
    return all(
        vars(optimizer)["state"].get(param) or param.grad is None
        for group in optimizer.param_groups
        if group.get("momentum")
        for param in group["params"]
    )


def _skip(cycle: Cycle) -> None:
    scaler = cycle.overflowed
    assert scaler is not None
    say(f"Gradient overflow.  Skipping step, loss scaler {scaler.loss_id} reducing loss scale to {scaler.scale()}")
    cycle.use_up(skipped=True)
    # To a scheduler, a skipped step is a step.
    for attributes in map(vars, cycle.weights.attached):
        attributes["_opt_called"] = True
        if attributes.get("_step_count") == 0:
            attributes["_step_count"] = 1


def _supervise(cycle: Cycle, closure: Closure) -> Closure:
    """The closure runs the model, so it needs the masters' current values, and the casts that step() stops."""
    region, weights = thread.region, cycle.weights
    tensors = weights.updated()
    versions = [tensor._version for tensor in tensors]
    calls = 0

    def evaluate() -> object:
        nonlocal calls
        calls += 1
        under_way = calls > 1 or versions != [tensor._version for tensor in tensors]
        if under_way:
            masters.copy_to_model(weights.masters)
        for _ in range(_RETRIES):
            with inside(region):
                loss = closure()
            masters.catch_up(weights.masters)
            _complete(cycle)
            cycle.read_flag()
            if cycle.verdict is not Verdict.OVERFLOW:
                return loss
            if not under_way:
                raise _Skipped(loss)
            # The weights have moved, so it is too late to skip. The pass runs again, at the lower scale.
            cycle.retry()
        raise FloatingPointError(
            "The closure's gradients are not finite at any loss scale, part of the way through optimizer.step(). "
            "Lower the learning rate, or run the part that overflows inside ampshim.fp32()."
        )

    return evaluate
