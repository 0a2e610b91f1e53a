"""`optimizer.step()` under amp: skip it after an overflow, or run it and update the model from the masters."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

from ...patching import Args, Function, Kwargs
from ..base.compat import autocast_off
from ..base.messages import say
from ..base.protocols import Closure, Optimizer
from ..base.state import Region, current, thread
from ..casts.regions import inside
from ..copies import refusals, saved_copies
from .cycle import Cycle, Phase, Verdict
from .weights import Weights

# A closure that still overflows after the scale has been halved this often is not finite at any scale.
_RETRIES = 40
# With fused=True, these optimizers read an overflow flag on the device, and skip there.
_TORCHS_FUSED = tuple(getattr(torch.optim, name) for name in ("SGD", "Adam", "AdamW") if hasattr(torch.optim, name))


class SkipsOnDevice:
    """The base of the supplied optimizers, whose step changes nothing if the flag in their `found_inf` is set."""

    def _is_ready_to_skip(self) -> bool:
        """Whether that holds for the coming step."""
        raise NotImplementedError


def reads_flag(weights: Weights) -> bool:
    """Whether this kind of optimizer can be handed a verdict that is on the device."""
    optimizer, groups = weights.optimizer, weights.optimizer.param_groups
    if isinstance(optimizer, SkipsOnDevice):
        # On a CPU there is no sync to save.
        return not weights.has_custom_step and any(param.is_cuda for group in groups for param in group["params"])
    return type(optimizer) in _TORCHS_FUSED and all(group.get("fused") for group in groups)


class _Skipped(Exception):
    """Leaves an optimizer's step from inside its closure, before it has changed anything. It carries the loss."""


def step(cycle: Cycle, original: Function, *args: Any, **kwargs: Any) -> Any:
    cycle.claim()
    weights = cycle.weights
    # A wrapper's step calls that of the optimizer inside it, and the work is done once, for the wrapper.
    if cycle.stepping:
        weights.inner_steps += 1
        if not (weights.masters and (weights.has_custom_step or _has_hooks(weights.optimizer))):
            return original(*args, **kwargs)
        weights.mirror.take(in_step=True)
        return _run_and_mirror(weights, original, args, kwargs)
    weights.refresh()
    if saved_copies.watched:
        saved_copies.before_step(weights.in_model())
    if weights.masters:
        weights.mirror.take()
    closure = kwargs.get("closure", args[0] if args else None)
    # SAM's step takes a closure, and starts from the gradients of a pass that has already run.
    if not callable(closure) or cycle.phase is Phase.UNSCALED:
        cycle.complete()
        if cycle.verdict is Verdict.ON_DEVICE and (
            callable(closure) or not _can_skip_itself(weights.optimizer, original)
        ):
            cycle.read_flag()
        if cycle.verdict is Verdict.OVERFLOW:
            return _skip(cycle, closure if callable(closure) else None)
    if callable(closure) and "closure" in kwargs:
        kwargs["closure"] = _supervise(cycle, closure)
    elif callable(closure):
        args = (_supervise(cycle, closure), *args[1:])

    inner_steps = weights.inner_steps
    flag, region, attributes = cycle.enter_step(), thread.region, vars(weights.optimizer)
    try:
        if flag is not None:
            attributes.update(grad_scale=None, found_inf=flag)
        # An optimizer's own arithmetic is never cast.
        if current.level.is_o1 and region is Region.NORMAL:
            thread.region = Region.UNCAST
        with autocast_off(current.level.autocast):
            result = _run_and_mirror(weights, original, args, kwargs) if weights.masters else original(*args, **kwargs)
    except _Skipped as skipped:
        _skip(cycle)
        return skipped.args[0]
    finally:
        cycle.leave_step()
        thread.region = region
        if flag is not None:
            del attributes["grad_scale"], attributes["found_inf"]
            # If the device has skipped the step and the script does not zero the gradients, a check must see them.
            cycle.doubt(None)
    # A wrapper that accumulates steps the optimizer inside it only now and then.
    is_wrapper = weights.has_custom_step and getattr(original, "__self__", weights.optimizer) is not weights.optimizer
    if weights.inner_steps != inner_steps or not is_wrapper:
        cycle.use_up(skipped=False)
    return result


def _run_and_mirror(weights: Weights, original: Function, args: Args, kwargs: Kwargs) -> Any:
    """Step the masters, and bring the result to the model. A hook or a custom step may write to the model meanwhile."""
    mirror, optimizer = weights.mirror, weights.optimizer
    has_hooks = _has_hooks(optimizer)
    if not (has_hooks or weights.has_custom_step):
        result = original(*args, **kwargs)
        mirror.overwrite()
        return result
    with contextlib.ExitStack() as stack:
        if has_hooks:
            hooked: Any = optimizer
            stack.enter_context(hooked.register_step_pre_hook(lambda *_: mirror.take(in_step=True)))
            first = stack.enter_context(hooked.register_step_post_hook(lambda *_: mirror.overwrite()))
            hooked._optimizer_step_post_hooks.move_to_end(first.id, last=False)
        if weights.has_custom_step and mirror.audited:
            stack.enter_context(refusals.unless_masters_are_stepped(optimizer, weights.masters))
        result = original(*args, **kwargs)
    mirror.take(in_step=True)
    mirror.overwrite()
    return result


def _has_hooks(optimizer: Optimizer) -> bool:
    if getattr(optimizer, "_optimizer_step_post_hooks", None) is None:
        return False
    hooked: Any = optimizer
    module = sys.modules["torch.optim.optimizer"]
    shared = [*module._global_optimizer_pre_hooks.values(), *module._global_optimizer_post_hooks.values()]
    # ampshim's own hooks only watch, and the step that `explain` measures must be the one that runs without it.
    foreign = [hook for hook in shared if not str(getattr(hook, "__module__", "")).startswith("ampshim.")]
    return bool(hooked._optimizer_step_pre_hooks or hooked._optimizer_step_post_hooks or foreign)


def _can_skip_itself(optimizer: Optimizer, original: Function) -> bool:
    """Hooks and a script's own wrapper around the step would run whatever the flag says. A scheduler's only counts."""
    is_schedulers = hasattr(original, "_wrapped_by_lr_sched") or hasattr(original, "_with_counter")
    # A script's wrapper may have copied a scheduler's mark, so it also matters what it wraps.
    function = getattr(original, "__wrapped__" if is_schedulers else "__func__", None)
    if _has_hooks(optimizer) or function is not type(optimizer).step:
        return False
    if isinstance(optimizer, SkipsOnDevice) and not optimizer._is_ready_to_skip():
        return False
    # A momentum buffer that a skipped step creates holds the overflow, or in torch's fused SGD is uninitialised.
    return all(
        param.grad is None or vars(optimizer)["state"].get(param, {}).get("momentum_buffer") is not None
        for group in optimizer.param_groups
        if group.get("momentum")
        for param in group["params"]
    )


def _skip(cycle: Cycle, closure: Closure | None = None) -> object:
    """Returns the closure's loss, as the step would."""
    with torch.enable_grad():
        loss = None if closure is None else closure()
    scaler = cycle.overflowed
    assert scaler is not None
    say(f"Gradient overflow.  Skipping step, loss scaler {scaler.loss_id} reducing loss scale to {scaler.scale()}")
    cycle.use_up(skipped=True)
    # To a scheduler, a skipped step is a step.
    for attributes in map(vars, cycle.weights.attached.alive()):
        attributes["_opt_called"] = True
        if attributes.get("_step_count") == 0:
            attributes["_step_count"] = 1
    return loss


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
        if weights.masters:
            weights.mirror.give(in_step=True)
        for _ in range(_RETRIES):
            with inside(region):
                loss = closure()
            # A custom step may have perturbed the weights for this pass, and mean to restore them.
            if weights.masters and not weights.has_custom_step:
                weights.mirror.take(in_step=True)
            cycle.complete()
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
