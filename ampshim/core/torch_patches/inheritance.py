"""Code that torch runs later, or in other threads, keeps its caller's region.

That is a checkpoint's recomputation, DataParallel's replicas, and the Python code inside a backward pass.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager

import torch.utils.checkpoint
import wrapt

from ...patching import Patches
from ..base.compat import TORCH
from ..base.imitation import imitate
from ..base.state import Region, autograd_threads, thread
from ..casts.fp32_region import fp32
from ..casts.regions import inside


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
    if TORCH >= (2, 3):
        engine = torch.autograd._engine_run_backward
        patches.set(torch.autograd, "_engine_run_backward", imitate(_on_this_thread(engine), engine))
    else:
        variable = torch.autograd.Variable
        patches.set(variable, "_execution_engine", _SharingEngine(variable._execution_engine))


def _on_this_thread(engine: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU's backward pass has a thread of its own, which knows of no region. Inside one, the caller runs the pass."""

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if thread.region is Region.NORMAL:
            return engine(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False), _again():
            return engine(*args, **kwargs)

    return run_backward


class _SharingEngine(wrapt.ObjectProxy):
    """Older torch cannot keep a pass on its caller's thread, so autograd's threads take the region while it runs."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if thread.region is Region.NORMAL:
            return self.__wrapped__.run_backward(*args, **kwargs)
        before = autograd_threads.region
        autograd_threads.switch(thread.region)
        try:
            with _again():
                return self.__wrapped__.run_backward(*args, **kwargs)
        finally:
            autograd_threads.switch(before)


def _again() -> ContextManager[None]:
    """torch takes fp32()'s function mode off for the length of a call such as `backward`. This puts it back."""
    return fp32() if thread.region is Region.FP32 else contextlib.nullcontext()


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
