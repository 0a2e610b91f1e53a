"""The region of a script's code that torch runs later, or in other threads.

A checkpoint's recomputation, DataParallel's replicas and a backward pass keep their caller's. A dataset is never cast.
"""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager

import torch.utils.checkpoint
import torch.utils.data
import wrapt

from ...patching import Args, Function, Kwargs
from ..base.state import Region, autograd_threads, current, thread
from ..casts import fp32_region, regions


def reentrant(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    result = call(*args, **kwargs)
    context, function = args[:2]
    context.run_function = _in_this_region(function)
    return result


def non_reentrant(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    return call(_in_this_region(args[0]), *args[1:], **kwargs)


def run_backward(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    """A GPU's backward pass has a thread of its own, which knows of no region. Inside one, the caller runs the pass."""
    if thread.region is Region.NORMAL:
        return call(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False), _again():
        return call(*args, **kwargs)


class SharingEngine(wrapt.ObjectProxy):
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
    return fp32_region.fp32() if thread.region is Region.FP32 else contextlib.nullcontext()


def parallel_apply(call: Function, wrapper: torch.nn.DataParallel, args: Args, kwargs: Kwargs) -> object:
    if thread.region is Region.NORMAL or not args:
        return call(*args, **kwargs)
    return call(list(map(_in_this_region, args[0])), *args[1:], **kwargs)


def _in_this_region(function: Function) -> Function:
    region = thread.region

    def call(*args: Any, **kwargs: Any) -> Any:
        if thread.region is region:
            return function(*args, **kwargs)
        with fp32_region.fp32() if region is Region.FP32 else regions.inside(region):
            return function(*args, **kwargs)

    return call


def fetch(call: Function, fetcher: object, args: Args, kwargs: Kwargs) -> object:
    """Datasets and collate functions are not cast: under apex they work on the host, out of its reach."""
    if current.level.is_o1 and (current.level.casts_cpu or torch.utils.data.get_worker_info() is not None):
        with regions.uncast():
            return call(*args, **kwargs)
    return call(*args, **kwargs)
