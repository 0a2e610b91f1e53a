"""A floor under the loss scale, and a `state_dict` that works in every tree and with amp off."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from ..core.base.protocols import State
from ..core.training import scalers
from ..patching import Patches
from .apex_modules import amp, amp_state, wrap_public


def apply(patches: Patches) -> None:
    patches.wrap(amp("scaler").LossScaler, "update_scale", _update_scale)
    for function in (state_dict, load_state_dict):
        name = function.__name__
        if hasattr(amp(), name):
            wrap_public(patches, "frontend", name, lambda _, __, args, kwargs, new=function: new(*args, **kwargs))
        else:
            patches.set(amp(), name, function)


def _update_scale(call: Callable[..., Any], scaler: Any, args: Any, kwargs: Any) -> Any:
    skip = call(*args, **kwargs)
    if skip and not scaler._min_loss_scale:
        scaler._loss_scale = max(scaler._loss_scale, scalers.LOWEST_SCALE)
    return skip


def state_dict(destination: State | None = None) -> State:
    return scalers.save(amp_state(), destination)


def load_state_dict(state_dict: Mapping[str, State]) -> None:
    scalers.load(amp_state(), state_dict)
