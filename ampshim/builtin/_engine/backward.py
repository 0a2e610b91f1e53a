"""O1 in a backward pass. The pass inherits autocast, which would cast the gradients of an fp32 region.

So autocast is switched off there, and on again for the Python code inside, which may run the model.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core.base.compat import NARROW, TORCH, autocast_off, set_autocast_dtype, set_autocast_enabled
from ...core.base.state import Region, current, thread
from ...core.casts.regions import read_autocast, rescue_kernels, restore_autocast
from ...core.torch_patches.inheritance import is_marked
from ...patching import Args, Function, Kwargs


def without_casts(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    devices = current.level.autocast
    with autocast_off(devices):
        if thread.rescue is None or not devices:
            return call(*args, **kwargs)
        with rescue_kernels(False):
            return call(*args, **kwargs)


def with_casts(call: Function, node: object, args: Args, kwargs: Kwargs) -> object:
    level = current.level
    if not level.autocast:
        return call(*args, **kwargs)
    # On a GPU this code runs in one of autograd's threads. That thread inherits whether autocast is on, but before
    # torch 2.5 not its dtype. The thread's weight cache is on, and would serve the first step's weights for ever.
    before = read_autocast(level.autocast)
    torch.set_autocast_cache_enabled(False)
    for device in level.autocast:
        if TORCH < (2, 5) and level.dtype is not None:
            set_autocast_dtype(device, level.dtype)
        if thread.region is Region.NORMAL and not is_marked(node):
            set_autocast_enabled(device, True)
    try:
        return call(*args, **kwargs)
    finally:
        restore_autocast(before)


def register_hook(call: Function, tensor: torch.Tensor, args: Args, kwargs: Kwargs) -> object:
    return call(*map(_hook_with_casts, args), **{name: _hook_with_casts(hook) for name, hook in kwargs.items()})


def get_backward_hooks(call: Function, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
    return tuple([_hook_with_casts(hook) for hook in hooks] for hooks in call())


def _hook_with_casts(hook: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        # A tensor's hook replaces its only argument, and a module's its second.
        return _like(with_casts(hook, None, args, kwargs), args[len(args) > 1])

    # The wrapper takes the hook's attributes, because torch marks some hooks with attributes and reads them later.
    vars(call).update(getattr(hook, "__dict__", {}))
    return call


def _like(new: object, old: object) -> object:
    """O1 may have widened a gradient that a hook returns, and autograd would refuse that."""
    if isinstance(new, tuple) and isinstance(old, tuple) and len(new) == len(old):
        return tuple(map(_like, new, old))
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and old.dtype in NARROW:
        return new.to(old.dtype) if new.dtype is torch.float32 else new
    return new
