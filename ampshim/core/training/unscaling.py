"""Unscaling gradients and checking them for overflow, in few launches and with no read-back."""

from __future__ import annotations

import functools
from typing import Any, Iterable

import torch
from torch import Tensor

from ..base.compat import has_fused_unscale, multiply_each, suits_foreach
from ..base.protocols import Scale

# A flag that a check has read and found clear serves the next check on its device, which saves that one a launch.
_clear_flags: dict[torch.device, Tensor] = {}


class OverflowCheck:
    """Collects, on each device, whether a gradient was not finite.

    A flag is 0 or 1, and never a sum, because torch's fused optimizers skip a step only for exactly 1.
    """

    def __init__(self) -> None:
        self.flags: dict[torch.device, Tensor] = {}

    def flag(self, device: torch.device) -> Tensor:
        if device not in self.flags:
            flag = _clear_flags.pop(device, None)
            self.flags[device] = torch.zeros((), dtype=torch.float32, device=device) if flag is None else flag
        return self.flags[device]

    def merged(self, device: torch.device) -> Tensor:
        """Leave one flag, on this device, that stands for all."""
        flag = self.flag(device)
        for other in [each for each in self.flags if each != device]:
            torch.max(flag, self.flags.pop(other).to(device), out=flag)
        return flag

    def found(self) -> bool:
        """Whether any gradient was not finite. This is a step's usual host sync."""
        flags = list(self.flags.values())
        if flags and (flags[0] if len(flags) == 1 else self.merged(flags[0].device)).item() != 0:
            return True
        _clear_flags.update(self.flags)
        self.flags = {}
        return False


@functools.lru_cache(maxsize=2)
def constant(value: float, device: torch.device) -> Tensor:
    """The scale or its inverse, as a tensor. They seldom change, and an op would build one from a number each time."""
    return torch.full((), value, dtype=torch.float32, device=device)


def is_one(scale: Scale) -> bool:
    """A scale that is on the device never counts as 1, since to look at it would be a sync."""
    return not isinstance(scale, Tensor) and scale == 1


def unscale(grads: Iterable[Tensor | None], scale: Scale, check: OverflowCheck | None) -> None:
    """Divide gradients by `scale` in place. Call it with autograd off."""
    if check is None and is_one(scale):
        return
    for (device, dtype), group in _grouped(grads).items():
        if check is not None and has_fused_unscale(device, dtype) and suits_foreach(group):
            inverse = scale.reciprocal().to(device) if isinstance(scale, Tensor) else constant(1 / scale, device)
            torch._amp_foreach_non_finite_check_and_unscale_(group, check.flag(device), inverse)
            continue
        if check is not None:
            # A finite number times zero is 0, and an infinity or a NaN times zero is NaN.
            totals = [(grad.float() if dtype is torch.float16 else grad).mul(0).sum().float() for grad in group]
            check.flag(device).masked_fill_(torch.isnan(torch.stack(totals).sum()), 1)
        multiply_each(group, 1 / float(scale))


def rescale(grads: Iterable[Tensor | None], factor: Scale) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        for (device, _), group in _grouped(grads).items():
            # The op takes a number in a tensor too. Only torch 2.3 and later is ever given one.
            number: Any = factor.to(device) if isinstance(factor, Tensor) else factor
            multiply_each(group, number)


def _grouped(grads: Iterable[Tensor | None]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    device = dtype = None
    group: list[Tensor] = []
    for grad in grads:
        if grad is None:
            continue
        if grad.dtype is not dtype or grad.device != device:
            device, dtype = grad.device, grad.dtype
            group = groups.setdefault((device, dtype), [])
        group.append(grad._values() if grad.is_sparse else grad)
    for device, dtype in [key for key in groups if not key[1].is_floating_point]:
        parts = [torch.view_as_real(grad) for grad in groups.pop((device, dtype))]
        groups.setdefault((device, parts[0].dtype), []).extend(parts)
    return groups
