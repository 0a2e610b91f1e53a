"""apex's compiled norms follow the rule of torch's own layer norm."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

from torch import Tensor

from ...core.base.compat import autocast_enabled, autocast_off, widen
from ...core.base.containers import float_dtypes
from ...core.base.imitation import imitate
from ...core.base.state import Region, run, thread
from ...core.casts.policies import Call
from ...patching import Patches
from .borrowing import real

# The functions through which the layers reach their kernels.
_FUNCTIONS = {
    "apex.normalization.fused_layer_norm": """
        fused_layer_norm fused_layer_norm_affine fused_rms_norm fused_rms_norm_affine
        mixed_dtype_fused_layer_norm_affine mixed_dtype_fused_rms_norm_affine""",
    "apex.contrib.layer_norm.layer_norm": "_fast_layer_norm",
}


def apply(patches: Patches) -> None:
    for name in _FUNCTIONS:
        patches.when_imported(name, functools.partial(_wrap_functions, patches, name))


def _wrap_functions(patches: Patches, module_name: str, module: ModuleType) -> None:
    swaps = []
    for name in _FUNCTIONS[module_name].split():
        function = real(module_name, name)
        if function is not None:
            patches.set(module, name, imitate(_widening(function, mixes=name.startswith("mixed")), function))
            swaps.append((function, getattr(module, name)))
    patches.rebind(swaps)


def _widening(function: Callable[..., Tensor], *, mixes: bool) -> Callable[..., Tensor]:
    """Unless its kernel `mixes`, a function refuses input and weights of different dtypes."""

    def norm(*args: Any, **kwargs: Any) -> Tensor:
        region = thread.region
        # apex narrows everything when autocast is on, and the built-in O1 keeps it on.
        if region is not Region.FP32 and not (run.autocast and region is Region.NORMAL):
            refused = not mixes and not autocast_enabled("cuda") and len(float_dtypes((*args, *kwargs.values()))) > 1
            if run.dtype is None or not refused:
                return function(*args, **kwargs)
        with autocast_off(("cuda",)):
            return Call(function, args, kwargs).run(widen)

    return norm
