"""apex's compiled norms follow the rule of torch's own layer norm."""

from __future__ import annotations

import functools

from torch import Tensor

from ...core.base.compat import autocast_enabled, autocast_off, widen
from ...core.base.containers import float_dtypes
from ...core.base.state import Region, current, thread
from ...core.casts.policies import Call
from ...patching import Args, Function, Kwargs


def norm(call: Function, _: None, args: Args, kwargs: Kwargs, mixes: bool = False) -> Tensor:
    """Unless a kernel `mixes`, it refuses input and weights of different dtypes."""
    level, region = current.level, thread.region
    refused = not mixes and not autocast_enabled("cuda") and len(float_dtypes((*args, *kwargs.values()))) > 1
    # apex narrows everything when autocast is on, and the built-in O1 keeps it on.
    if region is Region.FP32 or (level.autocast and region is Region.NORMAL) or (level.dtype and refused):
        with autocast_off(("cuda",)):
            return Call(call, args, kwargs).run(widen)
    return call(*args, **kwargs)


mixed_norm = functools.partial(norm, mixes=True)
