"""Schedulers that an old torch stored, whole or as their state."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from ...patching import Args, Function, Kwargs, Patches
from .signatures import converted

_CYCLES = ("_triangular_scale_fn", "_triangular2_scale_fn", "_exp_range_scale_fn")


def complete_when_unpickled(module: ModuleType, patches: Patches) -> None:
    base = module.LRScheduler

    def __setstate__(self: Any, state: Any) -> None:
        later = getattr(super(base, self), "__setstate__", None)
        if later is not None:
            return later(state)
        # The state of a subclass with `__slots__` has two parts.
        members, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(members or {})
        for name, value in slots.items():
            setattr(self, name, value)
        _complete(self, vars(self))

    patches.set(base, "__setstate__", __setstate__)


def _complete(scheduler: Any, members: dict[str, Any]) -> None:
    if "base_lrs" in members and "last_epoch" in members:
        members.setdefault("_step_count", members["last_epoch"] + 1)
    if isinstance(scheduler, CyclicLR) and "total_size" in members:
        members.setdefault("use_beta1", False)
        if "_scale_fn_custom" not in members:
            scale = members.pop("scale_fn")
            members["_scale_fn_custom"] = None if getattr(scale, "__name__", "") in _CYCLES else scale
            scheduler._init_scale_fn()
    if isinstance(scheduler, OneCycleLR) and "step_size_up" in members:
        rise = _phase(members["step_size_up"], "initial_lr", "max_lr", "max_momentum", "base_momentum")
        fall = _phase(members["total_steps"] - 1, "max_lr", "min_lr", "base_momentum", "max_momentum")
        members.setdefault("_schedule_phases", [rise, fall])


def _phase(*values: object) -> dict[str, object]:
    return dict(zip(("end_step", "start_lr", "end_lr", "start_momentum", "end_momentum"), values))


def cyclic_state(call: Function, args: Args, kwargs: Kwargs) -> None:
    """The function that scales a cycle was saved too. The scheduler that loads the state has its own."""

    def modern(state: dict[str, object]) -> dict[str, object]:
        if "_scale_fn_custom" in state:
            return state
        return {"_scale_fn_custom": None, **{key: value for key, value in state.items() if key != "scale_fn"}}

    call(*converted(args, kwargs, 1, "state_dict", modern), **kwargs)


def at_a_milestone(call: Function, args: Args, kwargs: Kwargs) -> list[float]:
    """Milestones were a list. Today's scheduler looks only at those that it meets, and takes them for a Counter."""
    if isinstance(args[0].milestones, (list, tuple)) and args[0].last_epoch in args[0].milestones:
        return at_an_epoch(call, args, kwargs)
    return call(*args, **kwargs)


def at_an_epoch(call: Function, args: Args, kwargs: Kwargs) -> list[float]:
    self = args[0]
    if not isinstance(self.milestones, (list, tuple)):
        return call(*args, **kwargs)
    passed = sum(milestone <= self.last_epoch for milestone in self.milestones)
    return [rate * self.gamma**passed for rate in self.base_lrs]


def _cmp(self: object, mode: str, threshold_mode: str, threshold: float, a: float, best: float) -> bool:
    """A pickled ReduceLROnPlateau holds this method."""
    margin = -threshold if mode == "min" else threshold
    bar = best * (1 + margin) if threshold_mode == "rel" else best + margin
    return a < bar if mode == "min" else a > bar
