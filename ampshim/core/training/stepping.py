"""`optimizer.step()` under amp: skip it after an overflow, or run it and update the model from the masters."""

from __future__ import annotations

from typing import Any, Callable

import torch

from .. import state_dicts
from ..base.compat import autocast_off
from ..base.messages import say, warn_once
from ..base.state import Region, run, thread
from ..casts.regions import inside
from . import masters
from .accumulation import drop_discarded
from .cycle import judge
from .stash import Stash, everyone
from .unscaling import OverflowCheck

# A closure that still overflows after the scale has been halved this often is not finite at any scale.
_RETRIES = 40


class _Skipped(Exception):
    """Leaves an optimizer's step from inside its closure, before it has changed anything."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


def step(stash: Stash, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if stash.stepping:  # a wrapper is calling the optimizer inside it
        return original(*args, **kwargs)
    stash.refresh()
    if state_dicts.loans:
        state_dicts.end_loans(stash.weights())
    if stash.masters:
        masters.catch_up(stash.masters)
    if callable(kwargs.get("closure")):
        kwargs["closure"] = _supervise(stash, kwargs["closure"])
    elif args and callable(args[0]):
        args = (_supervise(stash, args[0]), *args[1:])
    else:
        _complete_gradients(stash)
        if stash.found_inf is not None and not _has_all_state(stash.optimizer):
            stash.read_device_verdict()
        if stash.overflow is not None:
            return _skip(stash)

    found_inf, stash.found_inf, stash.stepping = stash.found_inf, None, True
    region = thread.region
    try:
        if found_inf is not None:
            stash.optimizer.grad_scale, stash.optimizer.found_inf = None, found_inf
        # An optimizer's own arithmetic is never cast.
        if run.ambient and region is Region.NORMAL:
            thread.region = Region.UNCAST
        with autocast_off(run.autocast):
            result = original(*args, **kwargs)
    except _Skipped as skipped:
        _skip(stash)
        return skipped.loss
    finally:
        stash.stepping, thread.region = False, region
        if found_inf is not None:
            del stash.optimizer.grad_scale, stash.optimizer.found_inf
    stash.has_stepped, stash.has_new_grads = True, False
    if stash.masters:
        masters.copy_to_model(stash.masters)
        stash.release_master_grads()
    return result


def _complete_gradients(stash: Stash) -> None:
    """Do what `scale_loss` was told to put off, so that no step sees scaled or unchecked gradients."""
    if stash.params_have_scaled_gradients or (stash.unchecked and stash.has_new_grads and stash.scaler.dynamic):
        check = OverflowCheck() if stash.scaler.dynamic else None
        counted = stash.params_have_scaled_gradients
        stash.after_backward(check)
        # After delay_overflow_check, the script may have updated the scale itself.
        if counted or (check is not None and check.found()):
            judge(stash.scaler, stash.loss_id, [stash], check, None)
    elif stash.has_new_grads:
        drop_discarded(stash.masters)
    elif any(master.param.grad is not None and master.value.grad is None for master in stash.masters):
        _take_plain_gradients(stash)


def _take_plain_gradients(stash: Stash) -> None:
    if all(other.scaler is None for other in everyone):  # nothing has ever been scaled
        stash.master_grads.masters, stash.master_grads.scale = stash.masters, 1.0
        with torch.no_grad():
            stash.master_grads.finish(None)
    else:
        warn_once(
            "optimizer.step() was called with no amp.scale_loss for this optimizer since its last step, so its "
            "master weights have no gradients and stay as they are. Pass every optimizer that a loss trains: "
            "`with amp.scale_loss(loss, [first, second]) as scaled: scaled.backward()`."
        )


def _has_all_state(optimizer: Any) -> bool:
    """Fused SGD leaves a new momentum buffer uninitialised if it skips the step that creates it."""
    return all(
        optimizer.state.get(param) or param.grad is None
        for group in optimizer.param_groups
        if group.get("momentum")
        for param in group["params"]
    )


def _skip(stash: Stash) -> None:
    assert stash.overflow is not None
    scaler, loss_id = stash.overflow
    say(f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scaler.loss_scale()}")
    stash.overflow, stash.found_inf, stash.has_new_grads = None, None, False
    # If the script does not zero the gradients now, the next check must see what they still hold.
    stash.unchecked = True
    stash.release_master_grads()
    # To a scheduler, a skipped step is a step.
    for optimizer in stash.attached:
        vars(optimizer)["_opt_called"] = True
        if vars(optimizer).get("_step_count") == 0:
            optimizer._step_count = 1


def _supervise(stash: Stash, closure: Callable[[], Any]) -> Callable[[], Any]:
    """The closure runs the model, so it needs the masters' current values, and the casts that step() stops."""
    region = thread.region
    tensors = stash.direct + [master.value for master in stash.masters]
    versions = [tensor._version for tensor in tensors]
    calls = 0

    def evaluate() -> Any:
        nonlocal calls
        calls += 1
        under_way = calls > 1 or versions != [tensor._version for tensor in tensors]
        if under_way:
            masters.copy_to_model(stash.masters)
        for _ in range(_RETRIES):
            with inside(region):
                loss = closure()
            masters.catch_up(stash.masters)
            _complete_gradients(stash)
            stash.read_device_verdict()
            if stash.overflow is None:
                return loss
            if not under_way:
                raise _Skipped(loss)
            # The weights have moved, so it is too late to skip. Try again, at the lower scale.
            stash.overflow = None
            for tensor in tensors:
                tensor.grad = None
        raise FloatingPointError(
            "The closure's gradients are not finite at any loss scale, part of the way through optimizer.step(). "
            "Lower the learning rate, or run the part that overflows inside ampshim.fp32()."
        )

    return evaluate
