"""`amp.state_dict()` and `amp.load_state_dict()`, in apex's format."""

from __future__ import annotations

import collections
import math
import warnings
from typing import Any, Mapping, MutableMapping

# fp16's smallest normal number. A scale that reached zero could never recover.
LOWEST_SCALE = 2.0**-14


def save(amp_state: Any, destination: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
    state = collections.OrderedDict() if destination is None else destination
    for index, scaler in enumerate(getattr(amp_state, "loss_scalers", ())):
        state[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return state


def load(amp_state: Any, state: Mapping[str, Any], *, keep_scale: bool = False) -> None:
    """With `keep_scale`, the saved scale is left out: bf16 needs none, whatever an fp16 run had reached."""
    if not hasattr(amp_state, "opt_properties"):
        raise RuntimeError("amp.load_state_dict was called before amp.initialize. Initialize first, then load.")
    unexpected = [key for key in state if "loss_scaler" not in str(key)]
    if unexpected:
        raise RuntimeError(
            f"Unexpected key(s) in state_dict: {', '.join(map(repr, unexpected))}. "
            "amp.load_state_dict takes what amp.state_dict() returned, such as checkpoint['amp']."
        )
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


def _parse(key: str, entry: Any) -> tuple[float, int]:
    try:
        scale, unskipped = float(entry["loss_scale"]), int(entry["unskipped"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{key} must hold the numbers 'loss_scale' and 'unskipped', but is {entry!r}.") from error
    if not 0 <= scale < math.inf:
        raise ValueError(f"{key} has the loss scale {scale}. Replace it with a positive number, such as 65536.")
    return scale, unskipped
