"""Attaching amp to an optimizer, so that it stays an ordinary one for schedulers, wrappers and pickle."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

import torch

from ..base.compat import TORCH
from . import masters
from .stash import Stash
from .stepping import step

# In a pickled or deep-copied optimizer: (master, weight) pairs, by which the copy finds its model again.
_LINKS = "_ampshim_masters"


def as_list(optimizers: Any) -> list[Any]:
    found = [] if optimizers is None else list(optimizers) if isinstance(optimizers, (list, tuple)) else [optimizers]
    for optimizer in found:
        if not isinstance(optimizer, torch.optim.Optimizer) and not (
            hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")
        ):
            raise TypeError(
                f"optimizers must be an optimizer or a list of optimizers, but one is a {type(optimizer).__name__}. "
                "Pass the torch.optim object itself."
            )
    return found


def stash_of(optimizer: Any) -> Stash | None:
    """The optimizer's own stash, and not one that a wrapper's __getattr__ would find."""
    stash = vars(optimizer).get("_amp_stash")
    return stash if isinstance(stash, Stash) else None


def attach(optimizer: Any, *, keeps_masters: bool, exact: bool, adopting: bool = False) -> Stash:
    """Put an optimizer, and those that it wraps, under amp. Doing so again only changes the settings.

    When `adopting` a wrapper that was made later, the settings of the optimizer inside it stand.
    """
    chain = _unwrap(optimizer)
    known = next(filter(None, map(stash_of, chain)), None)
    stash = known or Stash(chain[-1])
    for each in reversed(chain):
        if stash_of(each) is not stash:
            _patch(each, stash)
        for value, param in vars(each).pop(_LINKS, ()):
            stash.masters.append(masters.obtain(param, exact, value))
    if known is None or not adopting:
        stash.configure(keeps_masters=keeps_masters, exact=exact)
    return stash


def adopt(optimizers: Any, *, keeps_masters: bool, exact: bool) -> list[Stash]:
    """The stashes of the optimizers that `scale_loss` was given, which `initialize` may never have seen."""
    known = getattr(optimizers, "__dict__", {}).get("_amp_stash")
    if isinstance(known, Stash):
        return [known]
    stashes = [
        stash_of(optimizer) or attach(optimizer, keeps_masters=keeps_masters, exact=exact, adopting=True)
        for optimizer in as_list(optimizers)
    ]
    return list(dict.fromkeys(stashes))


def _unwrap(optimizer: Any) -> list[Any]:
    """The optimizer, then each one inside it that has the same groups."""
    chain = [optimizer]
    for outer in chain:
        for value in vars(outer).values():
            shares_groups = hasattr(value, "step") and getattr(value, "param_groups", None) is optimizer.param_groups
            if shares_groups and not any(value is seen for seen in chain):
                chain.append(value)
    return chain


def match_state_to_weights(optimizer: Any) -> None:
    """Without masters, state from before the model was cast must take the weights' new dtype."""
    if getattr(optimizer, "state", None):
        optimizer.load_state_dict(optimizer.state_dict())


def _patch(optimizer: Any, stash: Stash) -> None:
    attributes = vars(optimizer)
    attributes["_amp_stash"] = stash
    stash.attached.append(optimizer)

    def override(name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(optimizer, name, None)
        if original is None:
            return

        # A bound method that keeps the original's attributes: schedulers unbind it, and look for their marks.
        @functools.wraps(getattr(original, "__func__", original), assigned=("__name__", "__doc__"))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement(stash, original, *args, **kwargs)

        attributes[name] = types.MethodType(method, optimizer)

    override("step", step)
    override("zero_grad", _zero_grad)
    override("add_param_group", _add_param_group)
    override("load_state_dict", _load_state_dict)
    if isinstance(optimizer, torch.optim.Optimizer):
        override("__getstate__", _getstate)
    attributes["_amp_lazy_init"] = attributes["_lazy_init_maybe_master_weights"] = functools.partial(_settle, stash)
    attributes["_master_params_to_model_params"] = lambda: masters.copy_to_model(stash.masters)
    # apex's FusedSGD can read the scaled 16-bit gradients itself, but only from apex's own scale_loss.
    if attributes.get("materialize_master_grads") is False:
        attributes["materialize_master_grads"] = True


def _settle(stash: Stash) -> None:
    stash.refresh()
    masters.catch_up(stash.masters)


def _zero_grad(stash: Stash, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not stash.lazy_init_called:
        stash.refresh()
    stash.direct_grads.discard()
    to_none = kwargs.get("set_to_none", args[0] if args else True)
    # The masters' gradients go first, since torch may zero them in a way that a view does not allow.
    for master in stash.masters:
        if master.has_new_grad or master.shared:
            master.value.grad = None
        if to_none:
            master.param.grad = None
        elif master.param.grad is not None:
            master.param.grad.detach().zero_()
    # This is all that torch's own does, inside profiler marks that cost a small model 2% of its step.
    if to_none and TORCH >= (2, 0) and getattr(original, "__func__", None) is torch.optim.Optimizer.zero_grad:
        for group in stash.optimizer.param_groups:
            for param in group["params"]:
                param.grad = None
        return None
    return original(*args, **kwargs)


def _add_param_group(stash: Stash, original: Callable[..., Any], param_group: Any) -> Any:
    stash.refresh()
    params = param_group.get("params") if isinstance(param_group, dict) else None
    if params is not None and not isinstance(params, set):
        param_group["params"] = params = [params] if isinstance(params, torch.Tensor) else list(params)
        # torch's own check compares with the masters, and would miss these.
        mastered = {id(master.param) for master in stash.masters}
        if any(id(param[1] if isinstance(param, tuple) else param) in mastered for param in params):
            raise ValueError("some parameters appear in more than one parameter group")
    result = original(param_group)
    stash.refresh()
    return result


def _load_state_dict(stash: Stash, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # torch casts the state to the dtype of what the groups list, which must be the masters by now.
    stash.refresh()
    return original(*args, **kwargs)


def _getstate(stash: Stash, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    state = {name: value for name, value in original().items() if not _is_patch(name, value)}
    if stash.masters:
        masters.catch_up(stash.masters)
        state[_LINKS] = [(master.value, master.param) for master in stash.masters]
    return state


def _is_patch(name: str, value: Any) -> bool:
    helpers = ("_amp_stash", "_amp_lazy_init", "_lazy_init_maybe_master_weights", "_master_params_to_model_params")
    return name in helpers or (isinstance(value, types.MethodType) and value.__func__.__module__ == __name__)
