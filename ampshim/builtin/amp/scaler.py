"""The loss scale."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from ...core.base.messages import say
from ...core.training import unscaling
from ...core.training.scalers import LOWEST_SCALE

# While the scale lives on the device, the host looks at it once in this many steps.
_POLL_EVERY = 100


class LossScaler:
    """A static or dynamic loss scale, with the attribute names of apex's.

    For an optimizer that can skip a step on the device, the scale moves there. Reading it brings it back.
    """

    device_scale: Tensor | None = None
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

    def __getattr__(self, name: str) -> Any:
        # These two are absent while they live on the device.
        if name in ("_loss_scale", "_unskipped") and self.device_scale is not None:
            self._to_host()
            return getattr(self, name)
        raise AttributeError(f"'LossScaler' object has no attribute {name!r}")

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False

    def update_scale(self) -> bool:
        """Count one backward pass. Returns whether its step must be skipped."""
        if self.device_scale is not None:
            self._to_host()
        factor = self._scale_factor
        if self._has_overflow and self.dynamic:
            self._loss_scale = max(self._loss_scale / factor, self._min_loss_scale or LOWEST_SCALE)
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
        unused_scale: Any = None,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """Write the unscaled `model_grads` to `master_grads`. apex's own FP16_Optimizer calls this."""
        check = unscaling.OverflowCheck() if self.dynamic else None
        with torch.no_grad():
            targets = [new if new is old else new.copy_(old) for old, new in zip(model_grads, master_grads)]
            unscaling.unscale(targets, scale_override or self._loss_scale, check)
        self._has_overflow = self._has_overflow or (check is not None and check.found())

    def on_device(self, device: torch.device) -> bool:
        """Move the scale to the device, if the last pass was clean. Returns whether it is there."""
        if self.device_scale is not None:
            written = "_loss_scale" in vars(self) or "_unskipped" in vars(self)
            if written or self._passes >= _POLL_EVERY or self.device_scale.device != device:
                self._to_host()  # for one pass at least, so that an overflow is seen and explained
        elif self.dynamic and 0 < self._unskipped < self._scale_seq_len:
            self._clean = torch.full((), vars(self).pop("_unskipped"), dtype=torch.int32, device=device)
            self._skips = torch.zeros((), dtype=torch.float32, device=device)
            self._passes: int = 0
            self.device_scale = torch.full((), vars(self).pop("_loss_scale"), dtype=torch.float32, device=device)
        return self.device_scale is not None

    def update_on_device(self, found_inf: Tensor) -> None:
        if self.device_scale is None:  # the script read the scale during the pass
            self._has_overflow = bool(found_inf.item())
            self.update_scale()
            return
        factor = self._scale_factor
        torch._amp_update_scale_(self.device_scale, self._clean, found_inf, factor, 1 / factor, self._scale_seq_len)
        self.device_scale.clamp_(self._min_loss_scale or LOWEST_SCALE, self._max_loss_scale)
        self._skips.add_(found_inf)
        self._passes += 1

    def _to_host(self) -> None:
        if self.device_scale is not None:
            scale, clean, skips = torch.stack([self.device_scale, self._clean.float(), self._skips]).tolist()
            self.device_scale = None
            # What the script has written meanwhile stands.
            vars(self).setdefault("_loss_scale", scale)
            vars(self).setdefault("_unskipped", int(clean))
            if skips:
                say(f"Gradient overflow.  Skipped {int(skips)} of the last {self._passes} steps, loss scale {scale}")
