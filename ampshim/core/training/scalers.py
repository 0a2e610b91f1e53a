"""Loss scales: how one is used for a pass, on the host or on the device, and how `amp.state_dict()` saves it."""

from __future__ import annotations

import collections
import math
import threading
import warnings
from types import SimpleNamespace
from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor

from ..base.messages import say
from ..base.protocols import AmpState, LossScale, Protocol, Scale, State
from ..base.state import installation
from .unscaling import OverflowCheck

# This is fp16's smallest normal number. A scale that reached zero could never recover.
LOWEST_SCALE = 2.0**-14
# While a scale lives on the device, the host looks at it once in this many passes.
_POLL_EVERY = 100
# apex's `update_scale` asks nothing else of its flag.
_CLEAR_FLAG = SimpleNamespace(item=lambda: 0)
# A verdict passes through an attribute of the scale, which the losses of several threads may share.
_lock = threading.RLock()


class Scaler(Protocol):
    """All that the gradient cycle asks of a loss scale."""

    def scale(self) -> Scale: ...

    def new_check(self) -> OverflowCheck | None:
        """A check for one pass, or None for a static scale, which skips no step."""

    def update(self, check: OverflowCheck | None, loss: Tensor | None) -> bool | Tensor:
        """Count a pass. Returns whether its step must be skipped, as a bool or as a flag on the device."""


class HostScaler(NamedTuple):
    source: LossScale
    loss_id: int

    def scale(self) -> float:
        return self.source.loss_scale()

    def new_check(self) -> OverflowCheck | None:
        return OverflowCheck() if self.source.dynamic else None

    def update(self, check: OverflowCheck | None, loss: Tensor | None) -> bool:
        overflowed = check is not None and check.found()
        with _lock:
            self.source.clear_overflow_state()
            self.source._has_overflow = overflowed
            skip = _update_scale(self.source)
        for observer in installation.on_verdict:
            observer(loss, self.source, overflowed)
        return skip

    def moved_to(self, device: torch.device) -> Scaler:
        """The scaler on that device, or this one if the scale cannot go there now."""
        return (isinstance(self.source, MovableScale) and self.source.scaler_on(device, self)) or self


def _update_scale(source: LossScale) -> bool:
    """apex's scaler would read back the flag of its compiled unscale, which has not run. That would be a sync."""
    attributes = vars(source)
    flag = attributes.get("_overflow_buf")
    if flag is None:
        return source.update_scale()
    attributes["_overflow_buf"] = _CLEAR_FLAG
    try:
        return source.update_scale()
    finally:
        attributes["_overflow_buf"] = flag


class Uncounted:
    """For gradients that come from no pass of the optimizer's own: an overflow skips the step, and no scale changes."""

    def scale(self) -> float:
        return 1.0

    def new_check(self) -> OverflowCheck:
        return OverflowCheck()

    def update(self, check: OverflowCheck | None, loss: Tensor | None) -> bool:
        return check is not None and check.found()


class DeviceScaler:
    """Keeps a dynamic scale and its count of clean passes in tensors, so that a pass needs no sync."""

    def __init__(self, source: MovableScale, host: HostScaler, device: torch.device) -> None:
        self.source, self.host, self.passes = source, host, 0
        self.value = torch.full((), source._loss_scale, dtype=torch.float32, device=device)
        self.clean = torch.full((), source._unskipped, dtype=torch.int32, device=device)
        self.skips = torch.zeros((), dtype=torch.float32, device=device)
        self.last_flag = self.skips

    def scale(self) -> Tensor:
        return self.value.clone()

    def new_check(self) -> OverflowCheck:
        return OverflowCheck()

    def update(self, check: OverflowCheck | None, loss: Tensor | None) -> bool | Tensor:
        source, device = self.source, self.value.device
        # The host decides if the script has read the scale during the pass, or if gradients are on other devices.
        if source.on_device is not self or check is None or list(check.flags) != [device]:
            return self.host.update(check, loss)
        flag, factor = check.flag(device), source._scale_factor
        torch._amp_update_scale_(self.value, self.clean, flag, factor, 1 / factor, source._scale_seq_len)
        self.value.clamp_(source._min_loss_scale or LOWEST_SCALE, source._max_loss_scale)
        self.skips.add_(flag)
        self.passes, self.last_flag = self.passes + 1, flag
        return flag


def _read_back_first(name: str) -> Any:
    return property(
        lambda self: (self.__dict__ if self.on_device is None else self.on_host())[name],
        lambda self, value: self.on_host().__setitem__(name, value),
    )


class MovableScale:
    """The base of the supplied `LossScaler`. Reading or writing its scale, count or verdict brings all to the host."""

    dynamic: bool
    _scale_factor: float
    _scale_seq_len: int
    _min_loss_scale: float | None
    _max_loss_scale: float
    _loss_scale: float = _read_back_first("_loss_scale")
    _unskipped: int = _read_back_first("_unskipped")
    _has_overflow: bool = _read_back_first("_has_overflow")
    on_device: DeviceScaler | None = None

    def scaler_on(self, device: torch.device, host: HostScaler) -> DeviceScaler | None:
        """Move the scale to the device, if the last pass was clean."""
        with _lock:
            if self.on_device is None:
                if self.dynamic and 0 < self._unskipped < self._scale_seq_len:
                    self.on_device = DeviceScaler(self, host, device)
            elif self.on_device.passes >= _POLL_EVERY or self.on_device.value.device != device:
                # The scale stays on the host for one pass at least, so that a lasting overflow is seen and explained.
                self.on_host()
            return self.on_device

    def on_host(self) -> State:
        """Read the scale back, if it is on the device. Returns this object's attributes."""
        attributes = vars(self)
        with _lock:
            scaler = attributes.pop("on_device", None)
            if scaler is None:
                return attributes
            numbers = torch.stack([scaler.value, scaler.clean.float(), scaler.skips, scaler.last_flag])
            scale, clean, skips, overflowed = numbers.tolist()
            attributes.update(_loss_scale=scale, _unskipped=int(clean), _has_overflow=bool(overflowed))
        if skips:
            say(f"Gradient overflow.  Skipped {int(skips)} of the last {scaler.passes} steps, loss scale {scale}")
            for observer in installation.on_verdict:
                observer(None, scaler.host.source, True)
        return attributes

    __getstate__ = on_host

    def __setstate__(self, state: State) -> None:
        # Release 0.1 pickled a scale that was on the device as tensors.
        if state.get("device_scale") is not None:
            vars(self).update(_loss_scale=float(state["device_scale"]), _unskipped=int(state["_clean"]))
        vars(self).update({name: value for name, value in state.items() if name != "device_scale"})


def save(amp_state: AmpState, destination: State | None) -> State:
    state: State = collections.OrderedDict() if destination is None else destination
    for index, scaler in enumerate(getattr(amp_state, "loss_scalers", ())):
        state[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return state


def load(amp_state: AmpState, state: Mapping[str, State], *, keep_scale: bool = False) -> None:
    """With `keep_scale`, the saved scale is left out: bf16 needs none, whatever an fp16 run had reached."""
    if not hasattr(amp_state, "opt_properties"):
        raise RuntimeError("amp.load_state_dict was called before amp.initialize. Initialize first, then load.")
    cure = "amp.load_state_dict takes what amp.state_dict() returned, such as checkpoint['amp']."
    if not hasattr(state, "items"):
        raise TypeError(f"The state_dict is a {type(state).__name__}. {cure}")
    unexpected = [key for key in state if "loss_scaler" not in str(key)]
    if unexpected:
        raise RuntimeError(f"Unexpected key(s) in state_dict: {', '.join(map(repr, unexpected))}. {cure}")
    saved = [_parse(key, entry) for key, entry in state.items()]
    if not amp_state.opt_properties.enabled:
        return
    scalers = amp_state.loss_scalers
    if len(saved) != len(scalers):
        warnings.warn(
            f"The checkpoint has {len(saved)} loss scalers and amp has {len(scalers)}. Those that match were loaded. "
            "To load all, pass the same num_losses to amp.initialize.",
            stacklevel=3,
        )
    for scaler, (scale, unskipped) in zip(scalers, saved):
        scaler._unskipped = unskipped
        if not keep_scale:
            # Stock apex lets a scale fall to zero, and saves it.
            scaler._loss_scale = scale if scale > 0 else LOWEST_SCALE


def _parse(key: str, entry: State) -> tuple[float, int]:
    try:
        scale, unskipped = float(entry["loss_scale"]), int(entry["unskipped"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{key} must hold the numbers 'loss_scale' and 'unskipped', but is {entry!r}.") from error
    if not 0 <= scale < math.inf:
        raise ValueError(f"{key} has the loss scale {scale}. Replace it with a positive number, such as 65536.")
    return scale, unskipped
