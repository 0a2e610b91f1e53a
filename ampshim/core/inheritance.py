"""Code that torch runs later, or in other threads, keeps its caller's region: checkpoints and DataParallel."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch.utils.checkpoint

from ..patching import Patches
from .fp32 import fp32
from .regions import inside
from .state import Region, thread


def keep_region(patches: Patches) -> None:
    module: Any = torch.utils.checkpoint
    forward = module.CheckpointFunction.forward

    @functools.wraps(forward)
    def reentrant(context: Any, function: Callable[..., Any], *args: Any) -> Any:
        result = forward(context, function, *args)
        context.run_function = _in_this_region(function)
        return result

    patches.set(module.CheckpointFunction, "forward", staticmethod(reentrant))
    # The function that is handed the block to recompute, under the names that it has had.
    for name in ("_checkpoint_without_reentrant" + suffix for suffix in ("", "_generator", "_generator_impl")):
        if hasattr(module, name):
            patches.wrap(
                module, name, lambda call, _, args, kwargs: call(_in_this_region(args[0]), *args[1:], **kwargs)
            )
    patches.wrap(torch.nn.DataParallel, "parallel_apply", _apply_replicas)


def _apply_replicas(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if thread.region is Region.NORMAL or not args:
        return call(*args, **kwargs)
    return call(list(map(_in_this_region, args[0])), *args[1:], **kwargs)


def _in_this_region(function: Callable[..., Any]) -> Callable[..., Any]:
    region = thread.region

    def call(*args: Any, **kwargs: Any) -> Any:
        if thread.region is region:
            return function(*args, **kwargs)
        with fp32() if region is Region.FP32 else inside(region):
            return function(*args, **kwargs)

    return call
