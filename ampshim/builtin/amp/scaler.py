"""The loss scale."""

from __future__ import annotations

from typing import Iterable

import torch
from torch import Tensor

from ...core.training import scalers, unscaling


class LossScaler(scalers.MovableScale):
    """A static or dynamic loss scale, with the attribute names of apex's."""

    # A scaler that apex pickled opens as one of these, and has no factor of its own.
    _scale_factor = 2.0

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._loss_scale = min(max_loss_scale, init_scale) if self.dynamic else float(loss_scale)
        self._unskipped = 0
        self._scale_factor, self._scale_seq_len = scale_factor, scale_window
        self._min_loss_scale, self._max_loss_scale = min_loss_scale, max_loss_scale
        self._has_overflow = False

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False

    def update_scale(self) -> bool:
        """Count one backward pass. Returns whether its step must be skipped."""
        factor = self._scale_factor
        if self._has_overflow and self.dynamic:
            self._loss_scale = max(self._loss_scale / factor, self._min_loss_scale or scalers.LOWEST_SCALE)
            self._unskipped = 0
            return True
        self._unskipped += 1
        if self.dynamic and self._unskipped >= self._scale_seq_len:
            self._loss_scale = min(self._loss_scale * factor, self._max_loss_scale)
            self._unskipped = 0
        return False

    def unscale(
        self,
        model_grads: Iterable[Tensor],
        master_grads: Iterable[Tensor],
        unused_scale: float | None = None,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """Write the unscaled `model_grads` to `master_grads`. apex's own FP16_Optimizer calls this."""
        check = unscaling.OverflowCheck() if self.dynamic else None
        with torch.no_grad():
            targets = [new if new is old else new.copy_(old) for old, new in zip(model_grads, master_grads)]
            unscaling.unscale(targets, scale_override or self._loss_scale, check)
        self._has_overflow = self._has_overflow or (check is not None and check.found())
