"""The region of a script's code that torch runs later, or in other threads.

A custom Function's backward and a checkpoint's recomputation have the region of their forward. DataParallel's replicas
and a backward pass keep their caller's. An asyncio task has its own. A dataset is never cast.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
import weakref
from typing import Any, Iterator, Optional, Tuple

import torch.utils.checkpoint
import torch.utils.data
import wrapt

from ...patching import Args, Function, Kwargs
from ..base.compat import autocast_enabled
from ..base.messages import warn_once
from ..base.state import Region, Rescue, autograd_threads, current, thread
from ..casts import fp32_region, regions

_NORMAL = Region.NORMAL
# This is a region, the device types on which the built-in O1's autocast is stopped, and the rescue in force.
_Setting = Tuple[Region, Tuple[str, ...], Optional[Rescue]]


def mark_functions(original: Function) -> Function:
    """torch makes a node for each call of a custom Function, which compiled code and custom ops are too."""

    def initialize(node: object, *args: Any, **kwargs: Any) -> None:
        original(node, *args, **kwargs)
        if thread.region is not _NORMAL or not all(map(autocast_enabled, current.level.autocast)):
            # Only this node's methods are shadowed, so other nodes pay nothing in the backward pass.
            setting = thread.region, regions.autocast_stopped(), _rescue_for_backward()
            for name in ("apply", "apply_boxed"):
                setattr(node, name, functools.partial(_run_node, weakref.ref(node), name, setting))

    return initialize


def _rescue_for_backward() -> Rescue | None:
    """Stock apex casts a backward whose forward it did not, and the Function's code may rely on that."""
    if not current.level.is_o1 or thread.region is Region.FP32:
        return None
    if not current.level.autocast:
        return Rescue.WIDENING
    # The built-in engine's kernels reach compiled code too, whose dtypes must stay those that were traced.
    return (thread.region is _NORMAL and thread.rescue) or Rescue.MIXED


def is_marked(node: object) -> bool:
    return "apply" in getattr(node, "__dict__", ())


def _run_node(reference: weakref.ref[Any], name: str, setting: _Setting, *grads: object) -> object:
    node, (region, stopped, rescue) = reference(), setting
    # A pass that starts in a region keeps that, unless the node's is wider. Stock apex casts nothing there either.
    if thread.region is not _NORMAL:
        region, rescue = region if region is Region.FP32 else thread.region, thread.rescue
    with _set_to((region, stopped, rescue)):
        return getattr(type(node), name)(node, *grads)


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
        passes, this = autograd_threads.passes, (thread.region, threading.current_thread())
        # A pass that starts in one of autograd's threads is part of another, which may be that of any thread.
        scripts = [each for each in (*passes, this) if not isinstance(each[1], threading._DummyThread)]
        if len({region for region, _ in scripts}) > 1 and len({starter for _, starter in scripts}) > 1:
            warn_once(
                "two threads run backward passes at once, and only one is inside disable_casts() or fp32(). Before "
                "torch 2.3, the hooks and custom Functions of both then share that region on a GPU. Run such passes "
                "one at a time, or upgrade torch."
            )
        passes.append(this)
        try:
            autograd_threads.follow_passes()
            with _again():
                return self.__wrapped__.run_backward(*args, **kwargs)
        finally:
            passes.remove(this)
            autograd_threads.follow_passes()


def _again() -> regions.Manager:
    """torch takes fp32()'s function mode off for the length of a call such as `backward`. This puts it back."""
    return fp32_region.widened() if thread.region is Region.FP32 else contextlib.nullcontext()


def parallel_apply(call: Function, wrapper: torch.nn.DataParallel, args: Args, kwargs: Kwargs) -> object:
    if thread.region is Region.NORMAL or not args:
        return call(*args, **kwargs)
    return call(list(map(_in_this_region, args[0])), *args[1:], **kwargs)


def _in_this_region(function: Function) -> Function:
    setting = _read_setting()

    def call(*args: Any, **kwargs: Any) -> Any:
        # A backward pass switches a rescue's kernels off, which its thread's setting does not show.
        if thread.rescue is None and _read_setting() == setting:
            return function(*args, **kwargs)
        with _set_to(setting):
            return function(*args, **kwargs)

    return call


def _read_setting() -> _Setting:
    return thread.region, regions.autocast_stopped(), thread.rescue


@contextlib.contextmanager
def _set_to(setting: _Setting) -> Iterator[None]:
    region, stopped, rescue = setting
    with fp32_region.widened() if region is Region.FP32 else regions.inside(region, stopped), regions.rescuing(rescue):
        yield


def run_callback(call: Function, handle: asyncio.Handle, args: Args, kwargs: Kwargs) -> object:
    """Each step of a task is a callback. torch keeps autocast per thread, so the task's regions go on and off here."""
    around, was_in_callback = tuple(thread.held), thread.in_callback
    try:
        thread.in_callback = True
        regions.hold((*around, *handle._context.get(regions.entered, ())))  # type: ignore[attr-defined]
        return call(*args, **kwargs)
    finally:
        thread.in_callback = was_in_callback
        regions.hold(around)


def fetch(call: Function, fetcher: object, args: Args, kwargs: Kwargs) -> object:
    """Datasets and collate functions are not cast: under apex they work on the host, out of its reach."""
    if current.level.is_o1 and (current.level.casts_cpu or torch.utils.data.get_worker_info() is not None):
        with regions.for_script(regions.uncast):
            return call(*args, **kwargs)
    return call(*args, **kwargs)
