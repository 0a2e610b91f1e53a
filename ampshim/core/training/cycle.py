"""Turning an overflow check into a new loss scale and skipped steps."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from ..base.state import installation
from .stash import Stash
from .unscaling import OverflowCheck

_SKIP_ON_DEVICE = tuple(getattr(torch.optim, name) for name in ("SGD", "Adam", "AdamW") if hasattr(torch.optim, name))


def judge(scaler: Any, loss_id: int, stashes: Sequence[Stash], check: OverflowCheck | None, loss: Any) -> None:
    """`scaler` is apex's LossScaler or the built-in one."""
    overflowed = check is not None and check.found()
    scaler.clear_overflow_state()
    scaler._has_overflow = overflowed
    if scaler.update_scale():
        for stash in stashes:
            stash.overflow = scaler, loss_id
    for observer in installation.on_verdict:
        observer(loss, scaler, overflowed)


def can_skip_on_device(stashes: Sequence[Stash]) -> bool:
    """Whether this pass's verdict can stay on the device, where torch's own fused optimizers read it."""
    for stash in stashes:
        if type(stash.optimizer) not in _SKIP_ON_DEVICE or len(stash.attached) > 1:
            return False
        if not stash.has_stepped or stash.stepping or stash.has_new_grads or stash.unchecked:
            return False
        if not all(group.get("fused") for group in stash.optimizer.param_groups):
            return False
        if any(param.grad is not None for param in stash.direct):
            return False
    return True
