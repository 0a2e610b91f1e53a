"""The methods that an optimizer has under amp. They are its own attributes, so its class stays as it is."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import types
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from ...patching import Function
from ..base.compat import TORCH
from ..base.protocols import Group, Optimizer, State
from ..base.weak import WeakMethod
from . import accumulation, stepping
from .cycle import Cycle
from .stash import Stash

# A pickled or copied optimizer has (master, weight) pairs under this key, by which it finds its model again.
LINKS = "_ampshim_masters"
# Under this key it has the settings with which it is attached again as soon as it is loaded.
SETTINGS = "_ampshim_settings"
# The optimizers of these packages write only to what their groups list, and only in `step`.
_KNOWN = ("torch", "apex", "ampshim", "builtins")


def replace(optimizer: Optimizer, stash: Stash) -> None:
    attributes, weights = vars(optimizer), stash.cycle.weights
    custom = [kind for kind in type(optimizer).__mro__ if kind.__module__.partition(".")[0] not in _KNOWN]
    own = [name for kind in custom for name, value in vars(kind).items() if inspect.isfunction(value)]
    weights.attached.add(optimizer)
    weights.has_custom_step |= "step" in own
    replacements = {**{name: _other for name in own if name[0] != "_" and name != "state_dict"}, **_METHODS}
    originals = {name: getattr(optimizer, name, None) for name in replacements}
    # A wrapper's __getattr__ would answer with the state of the optimizer inside it.
    originals["__getstate__"] = types.MethodType(getattr(type(optimizer), "__getstate__", vars), optimizer)
    for name, replacement in {**replacements, "__getstate__": _getstate, **_HELPERS}.items():
        if name in _HELPERS or callable(originals[name]):
            original = originals.get(name) or replacement
            method = _method(replacement, stash.cycle, original, _binder(optimizer, name, original))
            attributes[name] = WeakMethod(method, optimizer)
    attributes["_amp_stash"] = stash
    # apex's FusedSGD can read the scaled 16-bit gradients itself, but only from apex's own scale_loss.
    if attributes.get("materialize_master_grads") is False:
        attributes["materialize_master_grads"] = True


def _binder(optimizer: Optimizer, name: str, original: Any) -> Callable[[Optimizer], Function]:
    """A function that gives the original back, and does not hold the optimizer if that can be helped."""
    if getattr(original, "__self__", None) is optimizer:
        if type(original) is types.MethodType:
            return functools.partial(types.MethodType, original.__func__)
        # A proxy, such as wrapt's, passes for a method, and its `__func__` is the function without the wrapper.
        if name not in vars(optimizer):
            return functools.partial(_bind, inspect.getattr_static(optimizer, name))
    return lambda _: original


def _bind(descriptor: Any, optimizer: Optimizer) -> Function:
    return descriptor.__get__(optimizer, type(optimizer))


def _method(replacement: Function, cycle: Cycle, original: Function, bind: Callable[[Optimizer], Function]) -> Function:
    """Schedulers unbind `step` and look for their marks on it, so the function has the original's attributes."""

    @functools.wraps(getattr(original, "__func__", original), assigned=("__name__", "__doc__"))
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return replacement(cycle, bind(self), *args, **kwargs)

    return method


def _other(cycle: Cycle, original: Function, *args: Any, **kwargs: Any) -> Any:
    """A method such as SAM's `first_step` or SWA's swap writes to the masters, and the model must run with that."""
    result = original(*args, **kwargs)
    _give(cycle)
    return _giving(cycle, result) if isinstance(result, contextlib.ContextDecorator) else result


def _give(cycle: Cycle) -> None:
    if cycle.weights.mirror.masters and not cycle.stepping:
        cycle.weights.mirror.give()


@contextlib.contextmanager
def _giving(cycle: Cycle, manager: Any) -> Iterator[object]:
    """The method was a context manager, which writes when it is entered and when it is left."""
    try:
        with manager as value:
            _give(cycle)
            yield value
    finally:
        _give(cycle)


def _lazy_init(cycle: Cycle, _: Function) -> None:
    cycle.weights.refresh()
    cycle.weights.mirror.take()


def _to_model(cycle: Cycle, _: Function) -> None:
    cycle.weights.mirror.follow()
    cycle.weights.mirror.overwrite()


def _zero_grad(cycle: Cycle, original: Function, *args: Any, **kwargs: Any) -> Any:
    cycle.claim()
    weights = cycle.weights
    if weights.listed is None:
        weights.refresh()
    cycle.discard()
    is_torchs = type(original) is types.MethodType and original.__func__ is torch.optim.Optimizer.zero_grad
    # This is all that torch's own does, inside profiler marks that cost a small model 2% of its step.
    if is_torchs and TORCH >= (2, 0) and (not (args or kwargs) or (not args and kwargs == {"set_to_none": True})):
        for group in weights.optimizer.param_groups:
            for param in group["params"]:
                param.grad = None
        if weights.masters:
            accumulation.zero(weights.masters, to_none=True)
        return None
    if not weights.masters:
        return original(*args, **kwargs)
    # What the method does to the gradient of one master shows what its arguments and its defaults ask for.
    probe = min(weights.masters, key=lambda master: master.layout.length or math.inf).value
    held, ones = [master.value.grad for master in weights.masters], torch.ones_like(probe.data)
    for master in weights.masters:
        master.value.grad = ones if master.value is probe else None
    try:
        result = original(*args, **kwargs)
        left = probe.grad
    finally:
        for master, grad in zip(weights.masters, held):
            master.value.grad = grad
    # A wrapper that accumulates zeroes nothing until it has stepped.
    if len(weights.attached.references) > 1 and left is ones and ones._version == 0 and (ones != 0).any():
        return result
    accumulation.zero(weights.masters, to_none=left is None)
    if args or kwargs:
        accumulation.show_zeros(weights.masters)
    return result


def _add_param_group(cycle: Cycle, original: Function, param_group: Group) -> Any:
    cycle.weights.refresh()
    params = param_group.get("params") if isinstance(param_group, dict) else None
    if params is not None and not isinstance(params, set):
        param_group["params"] = params = [params] if isinstance(params, Tensor) else list(params)
        # torch's own check compares with the masters, and would miss these.
        mastered = {id(master.param) for master in cycle.weights.masters}
        if any(id(param[1] if isinstance(param, tuple) else param) in mastered for param in params):
            raise ValueError("some parameters appear in more than one parameter group")
    result = original(param_group)
    cycle.weights.refresh()
    return result


def _load_state_dict(cycle: Cycle, original: Function, *args: Any, **kwargs: Any) -> Any:
    # torch casts the state to the dtype of what the groups list, which must be the masters by now.
    cycle.weights.refresh()
    return original(*args, **kwargs)


def _getstate(cycle: Cycle, original: Callable[[], State]) -> State:
    state = original()
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if not isinstance(value, (WeakMethod, Stash))}
    state[SETTINGS] = cycle.weights.keeps_masters, cycle.weights.exact, cycle.weights.expects_checks
    if cycle.weights.masters:
        # The copy will take whatever differs from its masters for a write to its model.
        cycle.weights.mirror.give()
        state[LINKS] = [(master.value, master.param) for master in cycle.weights.masters]
    return state


_METHODS: dict[str, Function] = {
    "step": stepping.step,
    "zero_grad": _zero_grad,
    "add_param_group": _add_param_group,
    "load_state_dict": _load_state_dict,
}
# Scripts call these, which apex adds.
_HELPERS: dict[str, Function] = {
    "_amp_lazy_init": _lazy_init,
    "_lazy_init_maybe_master_weights": _lazy_init,
    "_master_params_to_model_params": _to_model,
}
