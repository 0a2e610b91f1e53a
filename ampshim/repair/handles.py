"""apex's handle, whose methods scripts call to switch O1's casts."""

from __future__ import annotations

from ..core.casts import regions, weight_cache
from ..core.torch_patches.applying import stop_level
from ..patching import Args, Function, Kwargs
from .apex_modules import amp


def idle_handle(absent: None) -> object:
    return amp("handle").NoOpHandle()


def disable_casts(call: Function, handle: object, args: Args, kwargs: Kwargs) -> regions.Manager:
    return regions.for_script(regions.uncast)


def deactivate(call: Function, handle: object, args: Args, kwargs: Kwargs) -> None:
    if handle is amp("amp")._DECORATOR_HANDLE:
        stop_level()


def clear_cache(call: Function, handle: object, args: Args, kwargs: Kwargs) -> None:
    call()
    weight_cache.clear()
