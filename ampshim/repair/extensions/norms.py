"""apex's compiled norms follow the rule of torch's own layer norm."""

from __future__ import annotations

from torch import Tensor

from ...core.base.compat import autocast_enabled, autocast_off, widen
from ...core.base.containers import float_dtypes
from ...core.base.state import Region, current, thread
from ...core.casts.policies import Call
from ...patching import Args, Function, Kwargs


def norm(call: Function, _: None, args: Args, kwargs: Kwargs) -> Tensor:
    """These kernels refuse input and weights of different dtypes, unless autocast makes apex narrow them all."""
    refused = current.level.dtype is not None and not autocast_enabled("cuda")
    if refused and len(float_dtypes((*args, *kwargs.values()))) > 1:
        return _in_fp32(call, args, kwargs)
    return mixed_norm(call, None, args, kwargs)


def mixed_norm(call: Function, _: None, args: Args, kwargs: Kwargs) -> Tensor:
    """apex narrows everything when autocast is on, and the built-in O1 keeps it on."""
    if thread.region is Region.FP32 or (current.level.autocast and thread.region is Region.NORMAL):
        return _in_fp32(call, args, kwargs)
    return call(*args, **kwargs)


def _in_fp32(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    with autocast_off(("cuda",)):
        return Call(call, args, kwargs).run(widen)
