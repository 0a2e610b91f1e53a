"""Following apex from one level to the next, so that each ends cleanly."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..core.base import arguments
from ..core.base.compat import NARROW
from ..core.base.imitation import replace
from ..core.base.state import installation, run
from ..core.casts import weight_cache
from ..core.casts.regions import is_active_flag
from ..core.training import attaching
from ..patching import Patches
from .apex_modules import amp, amp_state, by_name, wrap_public


def track_levels(patches: Patches) -> None:
    state = vars(amp_state())
    before = dict(state)
    patches.on_undo(lambda: (state.clear(), state.update(before)))
    patches.remember(amp("amp"), "_DECORATOR_HANDLE")
    handle = amp("handle").AmpHandle
    patches.set(handle, "_is_active", is_active_flag)
    patches.wrap(handle, "_deactivate", _deactivate)
    patches.wrap(handle, "_clear_cache", _clear_cache)
    patches.wrap(amp("utils"), "set_func_save", _set_func_save)
    patches.wrap(amp("frontend"), "_initialize", _initialize)
    wrap_public(patches, "frontend", "initialize", _check_and_initialize)
    wrap_public(patches, "amp", "init", _init)


def _stop() -> None:
    run.stop()
    weight_cache.clear()


def _set_func_save(call: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    """apex's own undo goes in the wrong order, and turns inherited attributes into own ones."""
    handle, owner, name, wrapper = args
    handle._all_wrappers.append((owner, name, wrapper))
    replace(run.patches, owner, name, wrapper)


def _deactivate(call: Callable[..., None], handle: Any, args: Any, kwargs: Any) -> None:
    if handle is amp("amp")._DECORATOR_HANDLE:
        _stop()


def _clear_cache(call: Callable[..., None], handle: Any, args: Any, kwargs: Any) -> None:
    call()
    weight_cache.clear()


def _init(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    given = by_name(call, args, kwargs)
    _stop()
    if given["enabled"]:
        run.dtype, run.ambient = given.get("patch_type", torch.float16), True
        run.patches.remember(torch.nn.modules.rnn, "_VF")
        run.patches.remember(amp("amp"), "_DECORATOR_HANDLE")
        run.patches.remember(amp_state(), "handle")
    return call(*args, **kwargs)


def _check_and_initialize(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    given = by_name(call, args, kwargs)
    if given["enabled"]:
        arguments.check_opt_level(given["opt_level"], amp("frontend").opt_levels)
    else:
        _stop()
    return call(*args, **kwargs)


def _initialize(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    given = by_name(call, args, kwargs)
    options, models = given["properties"], arguments.model_list(given["models"])
    _stop()
    run.verbosity = amp_state().verbosity
    if options.cast_model_type in NARROW:
        run.dtype = options.cast_model_type
    result = call(*args, **kwargs)
    for observer in installation.on_initialize:
        observer(models, attaching.as_list(given["optimizers"]), options)
    return result
