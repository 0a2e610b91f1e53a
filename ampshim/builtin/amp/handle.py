"""`amp.scale_loss`, `amp.disable_casts`, and the handle of the old API."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator

from torch import Tensor

from ...core.base.protocols import Optimizer, Optimizers
from ...core.base.state import current
from ...core.casts import weight_cache
from ...core.casts.regions import disable_casts, for_script, is_active_flag, uncast
from ...core.torch_patches.applying import stop_level
from ...core.training.scaling import scale_with, scaled_backward
from .._engine import hand_over
from ._amp_state import _amp_state
from .scaler import LossScaler

__all__ = ["AmpHandle", "NoOpHandle", "OptimWrapper", "disable_casts", "scale_loss"]


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Optimizers,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the scaled loss, to call `backward()` on. On exit, unscale the optimizers' gradients and check them.

    `loss_id` picks one of `num_losses` scales. `delay_unscale` leaves the gradients scaled until a later pass or
    the step, and `delay_overflow_check` does the same for the check. `model` is unused, as in apex.
    """
    block = scaled_backward(_amp_state, loss, optimizers, loss_id, delay_unscale, delay_overflow_check, exact=True)
    return hand_over.spare(loss, block)


class NoOpHandle:
    """The handle when there are no casts to switch: at every level but O1, and before `initialize`."""

    _is_active: bool | property = False
    has_cache = verbose = False
    _clear_cache = staticmethod(weight_cache.clear)
    _disable_casts = staticmethod(functools.partial(for_script, uncast))

    def is_active(self) -> bool:
        return False

    def scale_loss(self, loss: Tensor, optimizer: Optimizers) -> contextlib.AbstractContextManager[Tensor]:
        return contextlib.nullcontext(loss)

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> OptimWrapper:
        return OptimWrapper(optimizer, self, num_loss)

    def _deactivate(self) -> None:
        """There is nothing to switch off."""


class AmpHandle(NoOpHandle):
    """O1's handle, which `amp.init()` returns."""

    _is_active = is_active_flag

    def __init__(self, loss_scale: float | str = "dynamic", verbose: bool = False) -> None:
        self._loss_scale, self.verbose = loss_scale, verbose
        self._default_scaler = LossScaler(loss_scale)
        self._level = current.level.number

    def is_active(self) -> bool:
        return self._level == current.level.number and bool(self._is_active)

    def scale_loss(self, loss: Tensor, optimizer: Optimizers) -> contextlib.AbstractContextManager[Tensor]:
        return scale_with(self._default_scaler, 0, loss, optimizer)

    def _deactivate(self) -> None:
        if self._level == current.level.number:
            stop_level()


class OptimWrapper:
    """What `handle.wrap_optimizer` returns: the optimizer, with a `scale_loss` that has a scale for each loss."""

    def __init__(self, optimizer: Optimizer, amp_handle: NoOpHandle, num_loss: int) -> None:
        self._optimizer, self._loss_idx = optimizer, 0
        scale = amp_handle._loss_scale if isinstance(amp_handle, AmpHandle) else 1.0
        self._loss_scaler = [LossScaler(scale) for _ in range(num_loss)]

    def scale_loss(self, loss: Tensor) -> contextlib.AbstractContextManager[Tensor]:
        index, self._loss_idx = self._loss_idx % len(self._loss_scaler), self._loss_idx + 1
        return scale_with(self._loss_scaler[index], index, loss, self._optimizer)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._loss_idx = 0
        return self._optimizer.step(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)


_amp_state.handle = NoOpHandle()
