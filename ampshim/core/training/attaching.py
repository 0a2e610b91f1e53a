"""Attaching amp to an optimizer, so that it stays an ordinary one for schedulers, wrappers and pickle."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from ...patching import Function
from ..base.compat import TORCH
from ..base.protocols import Group, Optimizer, Optimizers, Options, State
from . import masters, stepping
from .cycle import Cycle
from .stash import Stash
from .weights import Weights

# A pickled or copied optimizer has (master, weight) pairs under this key, by which it finds its model again.
_LINKS = "_ampshim_masters"


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    found: list[Any] = (
        [] if optimizers is None else list(optimizers) if isinstance(optimizers, (list, tuple)) else [optimizers]
    )
    for optimizer in found:
        if not isinstance(optimizer, torch.optim.Optimizer) and not (
            hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")
        ):
            raise TypeError(
                f"optimizers must be an optimizer or a list of optimizers, but one is a {type(optimizer).__name__}. "
                "Pass the torch.optim object itself."
            )
    return found


def cycle_of(optimizer: object) -> Cycle | None:
    """The optimizer's own cycle, and not one that a wrapper's __getattr__ would find."""
    stash = getattr(optimizer, "__dict__", {}).get("_amp_stash")
    return stash.cycle if isinstance(stash, Stash) else None


def attach(optimizer: Optimizer, *, keeps_masters: bool, exact: bool, adopting: bool = False) -> Cycle:
    """Put an optimizer, and those that it wraps, under amp. Doing so again only changes the settings.

    When `adopting` a wrapper that was made later, the settings of the optimizer inside it stand.
    """
    chain = _unwrap(optimizer)
    known = next((vars(each)["_amp_stash"] for each in chain if cycle_of(each)), None)
    stash = known or Stash(Cycle(Weights(chain[-1])))
    weights = stash.cycle.weights
    for each in reversed(chain):
        if cycle_of(each) is not stash.cycle:
            _replace_methods(each, stash)
        for value, param in vars(each).pop(_LINKS, ()):
            weights.masters.append(masters.obtain(param, exact, value))
    if known is None or not adopting:
        weights.configure(keeps_masters=keeps_masters, exact=exact)
    return stash.cycle


def attach_all(optimizers: list[Optimizer], options: Options, originals: Mapping[int, Tensor] | None = None) -> None:
    """`amp.initialize`'s work. With the `originals` of `Weights.refresh`, exact masters are made at once.

    Without them, masters are made as apex makes them: at first use, from the rounded weights.
    """
    for optimizer in optimizers:
        weights = attach(optimizer, keeps_masters=bool(options.master_weights), exact=originals is not None).weights
        if originals is not None:
            weights.refresh(originals)
        # Without masters, state from before the model was cast must take the weights' new dtype.
        if options.cast_model_type and not options.master_weights and getattr(weights.optimizer, "state", None):
            weights.optimizer.load_state_dict(weights.optimizer.state_dict())


def adopt(optimizers: Optimizers, *, keeps_masters: bool, exact: bool) -> list[Cycle]:
    """The cycles of the optimizers that `scale_loss` was given, which `initialize` may never have seen."""
    known = cycle_of(optimizers)
    if known is not None:
        return [known]
    cycles = [
        cycle_of(optimizer) or attach(optimizer, keeps_masters=keeps_masters, exact=exact, adopting=True)
        for optimizer in as_list(optimizers)
    ]
    return list(dict.fromkeys(cycles))


def _unwrap(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, then each one inside it that has the same groups."""
    chain = [optimizer]
    for outer in chain:
        for value in vars(outer).values():
            shares_groups = hasattr(value, "step") and getattr(value, "param_groups", None) is optimizer.param_groups
            if shares_groups and not any(value is seen for seen in chain):
                chain.append(value)
    return chain


def _replace_methods(optimizer: Optimizer, stash: Stash) -> None:
    attributes, cycle = vars(optimizer), stash.cycle
    attributes["_amp_stash"] = stash
    cycle.weights.attached.append(optimizer)

    methods: dict[str, Function] = {"__getstate__": _getstate} if isinstance(optimizer, torch.optim.Optimizer) else {}
    for name, replacement in {**methods, **_METHODS}.items():
        if getattr(optimizer, name, None) is not None:
            attributes[name] = types.MethodType(_method(replacement, cycle, getattr(optimizer, name)), optimizer)
    attributes["_amp_lazy_init"] = attributes["_lazy_init_maybe_master_weights"] = functools.partial(_update, cycle)
    attributes["_master_params_to_model_params"] = lambda: masters.copy_to_model(cycle.weights.masters)
    # apex's FusedSGD can read the scaled 16-bit gradients itself, but only from apex's own scale_loss.
    if attributes.get("materialize_master_grads") is False:
        attributes["materialize_master_grads"] = True


def _method(replacement: Function, cycle: Cycle, original: Function) -> Function:
    """Schedulers unbind `step` and look for their marks on it, so the function has the original's attributes."""

    @functools.wraps(getattr(original, "__func__", original), assigned=("__name__", "__doc__"))
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return replacement(cycle, original, *args, **kwargs)

    return method


def _update(cycle: Cycle) -> None:
    cycle.weights.refresh()
    masters.catch_up(cycle.weights.masters)


def _zero_grad(cycle: Cycle, original: Function, *args: Any, **kwargs: Any) -> Any:
    if cycle.weights.listed is None:
        cycle.weights.refresh()
    cycle.discard()
    to_none = kwargs.get("set_to_none", args[0] if args else True)
    # The masters' gradients go first, since torch may zero them in a way that a view does not allow.
    for master in cycle.weights.masters:
        if master.has_new_grad or master.shared:
            master.value.grad = None
        if to_none:
            master.param.grad = None
        elif master.param.grad is not None:
            master.param.grad.detach().zero_()
    # This is all that torch's own does, inside profiler marks that cost a small model 2% of its step.
    if to_none and TORCH >= (2, 0) and getattr(original, "__func__", None) is torch.optim.Optimizer.zero_grad:
        for group in cycle.weights.optimizer.param_groups:
            for param in group["params"]:
                param.grad = None
        return None
    return original(*args, **kwargs)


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
    state = {name: value for name, value in original().items() if not _is_patch(name, value)}
    if cycle.weights.masters:
        masters.catch_up(cycle.weights.masters)
        state[_LINKS] = [(master.value, master.param) for master in cycle.weights.masters]
    return state


def _is_patch(name: str, value: object) -> bool:
    helpers = ("_amp_stash", "_amp_lazy_init", "_lazy_init_maybe_master_weights", "_master_params_to_model_params")
    return name in helpers or (isinstance(value, types.MethodType) and value.__func__.__module__ == __name__)


_METHODS: dict[str, Function] = {
    "step": stepping.step,
    "zero_grad": _zero_grad,
    "add_param_group": _add_param_group,
    "load_state_dict": _load_state_dict,
}
