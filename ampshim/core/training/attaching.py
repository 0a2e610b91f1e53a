"""Attaching amp to an optimizer, so that it stays an ordinary one for schedulers, wrappers and pickle."""

from __future__ import annotations

import traceback
import weakref
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..base.compat import NARROW, TORCH, casting_loaded_state
from ..base.protocols import Optimizer, Optimizers, Options
from ..base.state import thread
from ..copies import masters, refusals
from . import methods
from .cycle import Cycle, Phase
from .stash import Stash
from .weights import Weights, in_groups


class _Settings(NamedTuple):
    keeps_masters: bool
    exact: bool
    is_dynamic: bool


# An optimizer that is made later gets the settings with which its model was initialized.
_models: weakref.WeakKeyDictionary[torch.nn.Module, _Settings] = weakref.WeakKeyDictionary()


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
            methods.replace(each, stash)
        for value, param in vars(each).pop(methods.LINKS, ()):
            master = masters.obtain(param, exact, value)
            if master not in weights.masters:
                weights.masters.append(master)
        vars(each).pop(methods.SETTINGS, None)
    weights.swap_late_state()
    if known is None or not adopting:
        weights.configure(keeps_masters=keeps_masters, exact=exact)
    return stash.cycle


def attach_all(
    models: Sequence[torch.nn.Module],
    optimizers: list[Optimizer],
    options: Options,
    originals: Mapping[int, Tensor] | None = None,
) -> None:
    """`amp.initialize`'s work. With the `originals` of `Weights.reserve`, exact masters are made at once.

    Without them, masters are made as apex makes them: at first use, from the rounded weights.
    """
    settings = _Settings(
        bool(options.master_weights), originals is not None, options.options["loss_scale"] == "dynamic"
    )
    _models.update(dict.fromkeys(models, settings))
    for optimizer in optimizers:
        weights = attach(optimizer, keeps_masters=settings.keeps_masters, exact=settings.exact).weights
        weights.expects_checks = settings.is_dynamic
        if originals is not None:
            weights.reserve(originals)
        # Without masters, state from before the model was cast must take the weights' new dtype.
        if options.cast_model_type and not options.master_weights and getattr(weights.optimizer, "state", None):
            with casting_loaded_state():
                weights.optimizer.load_state_dict(weights.optimizer.state_dict())


def adopt(optimizers: Optimizers, *, keeps_masters: bool, exact: bool) -> list[Cycle]:
    """The cycles of the optimizers that `scale_loss` was given, which `initialize` may never have seen."""
    known = cycle_of(optimizers)
    if known is not None:
        return [known]
    cycles = [cycle_of(each) or _adopt(each, _Settings(keeps_masters, exact, False)) for each in as_list(optimizers)]
    return list(dict.fromkeys(cycles))


def adopt_if_mastered(optimizer: Optimizer) -> None:
    """torch is about to cast the optimizer's state to the dtype of what its groups list, which must be the masters."""
    if cycle_of(optimizer) is None and any(param.dtype in NARROW for param in in_groups(optimizer)):
        settings = _settings_of(optimizer)
        if settings is not None and settings.keeps_masters:
            _adopt(optimizer, settings).weights.refresh()


def adopt_copy(optimizer: Optimizer) -> None:
    """A script may write to a copy's weights, or step it, before `scale_loss` has ever been given the copy."""
    if methods.SETTINGS in getattr(optimizer, "__dict__", ()) and cycle_of(optimizer) is None and _has_loaded_values():
        settings = _Settings(*vars(optimizer)[methods.SETTINGS])
        weights = attach(optimizer, keeps_masters=settings.keeps_masters, exact=settings.exact, adopting=True).weights
        weights.expects_checks |= settings.is_dynamic
        if weights.masters:
            weights.refresh()


def _has_loaded_values() -> bool:
    """In torch's older file format, tensors get their values only after all objects have been built."""
    return TORCH >= (1, 6) and all(frame.f_code.co_name != "_legacy_load" for frame, _ in traceback.walk_stack(None))


def _adopt(optimizer: Optimizer, default: _Settings) -> Cycle:
    settings = _settings_of(optimizer) or default
    if settings.keeps_masters:
        refusals.check([], [optimizer])
    cycle = attach(optimizer, keeps_masters=settings.keeps_masters, exact=settings.exact, adopting=True)
    cycle.weights.expects_checks |= settings.is_dynamic
    return cycle


def _settings_of(optimizer: Optimizer) -> _Settings | None:
    listed = set(map(id, in_groups(optimizer)))
    found = [each for model, each in list(_models.items()) if not listed.isdisjoint(map(id, model.parameters()))]
    return max(found, default=None)


def _unwrap(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, then each one inside it that has the same groups."""
    chain = [optimizer]
    for outer in chain:
        for value in vars(outer).values():
            shares_groups = hasattr(value, "step") and getattr(value, "param_groups", None) is optimizer.param_groups
            if shares_groups and not any(value is seen for seen in chain):
                chain.append(value)
    return chain


def handing_out(optimizer: Optimizer, params: Iterable[Tensor]) -> Iterator[Tensor]:
    """`amp.master_params`. A loop over it between steps may write, and what runs next may go around the model."""
    cycle = cycle_of(optimizer)
    if cycle is None or not cycle.weights.masters:
        yield from params
        return
    mirror = cycle.weights.mirror
    mirror.handed_out = True
    if thread.asked_for_clip is None:
        cycle.note_asking()
    else:
        thread.asked_for_clip.append(cycle)
    yield from params
    if cycle.phase is Phase.EMPTY and not cycle.stepping:
        mirror.give_if_bypassed()
