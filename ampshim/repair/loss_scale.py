"""A floor under the loss scale, and a `state_dict` that works in every tree and with amp off."""

from __future__ import annotations

from typing import Mapping

from ..core.base.protocols import LossScale, State
from ..core.training import scalers
from ..patching import Args, Function, Kwargs, Patches
from .apex_modules import amp, amp_state


def supply_state_dict(patches: Patches) -> None:
    pairs = [(getattr(amp(), new.__name__, None), new) for new in (state_dict, load_state_dict)]
    for old, new in pairs:
        if old is None:
            patches.set(amp(), new.__name__, new)
    patches.rebind([(old, new) for old, new in pairs if old is not None])


def update_scale(call: Function, scaler: LossScale, args: Args, kwargs: Kwargs) -> bool:
    skip: bool = call(*args, **kwargs)
    if skip and not scaler._min_loss_scale:
        scaler._loss_scale = max(scaler._loss_scale, scalers.LOWEST_SCALE)
    return skip


def state_dict(destination: State | None = None) -> State:
    return scalers.save(amp_state(), destination)


def load_state_dict(state_dict: Mapping[str, State]) -> None:
    scalers.load(amp_state(), state_dict)
