"""Stretches of one thread's or one task's code in which the casts change."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from typing import Callable, ContextManager, Iterable, Iterator, List, Sequence, Tuple

import torch

from ..base.compat import (
    autocast_dtype,
    autocast_enabled,
    break_graph,
    is_compiling,
    set_autocast_dtype,
    set_autocast_enabled,
)
from ..base.messages import warn_once
from ..base.state import Level, Region, Rescue, current, thread

# While a rescue is in force, the built-in O1 has kernels on this dispatch key. torch has none there, and treats the
# key as autocast's wherever it saves, guards or suspends autocast.
RESCUE_KEY = "AutocastIPU"
ENTERS_A_REGION = "it enters amp.disable_casts() or ampshim.fp32()"
Manager = ContextManager[object]
_NOTHING = contextlib.nullcontext()
# By its identifier, this has the level of each thread that keeps autocast on.
casting_threads: dict[int, Level] = {}
# This says whether autocast's weight cache is on, and for each device type whether autocast is on, and its dtype.
AutocastSettings = Tuple[bool, List[Tuple[str, bool, torch.dtype]]]


def read_autocast(devices: Sequence[str]) -> AutocastSettings:
    return torch.is_autocast_cache_enabled(), [(each, autocast_enabled(each), autocast_dtype(each)) for each in devices]


def restore_autocast(settings: AutocastSettings) -> None:
    torch.set_autocast_cache_enabled(settings[0])
    for device, enabled, dtype in settings[1]:
        set_autocast_enabled(device, enabled)
        set_autocast_dtype(device, dtype)


def follow_level(level: Level | None = None) -> None:
    """Bring this thread's autocast, which torch keeps per thread, in line with `level`, or the one in force."""
    # Another thread may have ended one of this thread's stretches.
    hold(thread.held)
    _follow(level or current.level)


def _follow(level: Level) -> None:
    thread.level = level
    if thread.autocast_before is not None:
        restore_autocast(thread.autocast_before)
        thread.autocast_before = None
    casting_threads.pop(threading.get_ident(), None)
    if level.autocast and level.dtype is not None:
        casting_threads[threading.get_ident()] = level
        thread.autocast_before = read_autocast(level.autocast)
        # torch's cache serves stale weights, and casts made under no_grad, until a `with autocast` block ends.
        torch.set_autocast_cache_enabled(False)
        for device in level.autocast:
            set_autocast_dtype(device, level.dtype)
            set_autocast_enabled(device, thread.region is Region.NORMAL)


def switch(region: Region) -> None:
    """This must not name `torch`. torch.compile would then compile it by itself, and drop its change to autocast."""
    # Many ops are cast only when their graph is lowered, by which time a region that was merely traced has ended.
    if thread.in_compiled_call:
        break_graph(ENTERS_A_REGION)
    thread.region = region
    for device in current.level.autocast:
        set_autocast_enabled(device, region is Region.NORMAL)


class inside:
    """Enter a region. `also_autocast` names devices on which the user's own autocast must stop as well.

    It must end before any region around it does. Code that may yield or await needs a `Stretch`.
    """

    def __init__(self, region: Region, also_autocast: Sequence[str] = ()) -> None:
        self.region, self.also_autocast = region, also_autocast

    def __enter__(self) -> None:
        self.before, self.level, self.autocast_before = thread.region, current.level, thread.autocast_before
        self.settings = [(device, autocast_enabled(device)) for device in (*self.level.autocast, *self.also_autocast)]
        switch(self.region)
        for device in self.also_autocast:
            set_autocast_enabled(device, False)

    def __exit__(self, *exception: object) -> None:
        thread.region, changed = self.before, current.level is not self.level
        # If amp.initialize ran inside, the thread goes back to the earlier level's settings, and follows from there.
        if changed and thread.autocast_before is not None:
            restore_autocast(thread.autocast_before)
        for device, enabled in self.settings:
            set_autocast_enabled(device, enabled)
        if changed:
            thread.autocast_before = self.autocast_before
            _follow(current.level)


def uncast() -> inside:
    """Stop O1's casts. An enclosing fp32() region stays in force."""
    return inside(Region.FP32 if thread.region is Region.FP32 else Region.UNCAST)


def autocast_stopped() -> tuple[str, ...]:
    """The device types on which the built-in O1 keeps autocast on, but on which it is off now."""
    return tuple([device for device in current.level.autocast if not autocast_enabled(device)])


@contextlib.contextmanager
def rescuing(rescue: Rescue | None) -> Iterator[None]:
    """Put a rescue in force, or none. On the built-in engine, it acts only if autocast is stopped by now."""
    before, thread.rescue = thread.rescue, rescue
    try:
        with rescue_kernels(bool(rescue and autocast_stopped())) if current.level.autocast else _NOTHING:
            yield
    finally:
        thread.rescue = before


@contextlib.contextmanager
def rescue_kernels(wanted: bool) -> Iterator[None]:
    """No tensor has their key, so the thread must include it. Like any of autocast's, it is excluded while off."""
    key, state = getattr(torch._C.DispatchKey, RESCUE_KEY), torch._C
    before = state._dispatch_tls_is_dispatch_key_included(key), state._dispatch_tls_is_dispatch_key_excluded(key)
    state._dispatch_tls_set_dispatch_key_included(key, wanted)
    state._dispatch_tls_set_dispatch_key_excluded(key, not wanted)
    try:
        yield
    finally:
        state._dispatch_tls_set_dispatch_key_included(key, before[0])
        state._dispatch_tls_set_dispatch_key_excluded(key, before[1])


class Stretch:
    """A region around a script's code, which may yield or await, and so may end before a region that began later.

    `make` gives a context manager that puts the region in force. That is left, and made again, as often as needed.
    """

    def __init__(self, make: Callable[[], Manager], owner: object = None) -> None:
        self.make, self.owner = make, owner

    def __enter__(self) -> None:
        loop = None if thread.in_callback else asyncio._get_running_loop()
        self.is_open, self.home, self.may_leak = True, vars(thread), loop is not None
        hold([*thread.held, self])
        entered.set(tuple(thread.held))
        if loop is not None and thread.checking_loop is not loop:
            thread.checking_loop = loop
            loop.call_soon(_check_for_leak)

    def __exit__(self, *exception: object) -> None:
        self.is_open = False
        hold(thread.held)
        if self.home is not vars(thread) and self in self.home["held"]:
            # Only that thread can switch its autocast. It seems to be behind the level now, so a model will do that.
            self.home["level"] = None
            if not any(each.is_open for each in list(self.home["held"])):
                self.home["region"] = Region.NORMAL
            warn_once(
                "a disable_casts() or fp32() region ended in another thread than the one in which it began, and it "
                "held only for that one. In a generator, end the region before each `yield`."
            )


# These are the stretches that a task has entered, or in which it was made. Some may have ended since.
entered: contextvars.ContextVar[tuple[Stretch, ...]] = contextvars.ContextVar("ampshim.entered", default=())


def hold(stretches: Iterable[Stretch]) -> None:
    """Put those of these stretches that are open in force on this thread, and no others."""
    held, wanted = thread.held, [each for each in dict.fromkeys(stretches) if each.is_open]
    while list(held) != wanted[: len(held)]:
        held.popitem()[1].__exit__(None, None, None)
    for stretch in wanted[len(held) :]:
        manager = stretch.make()
        manager.__enter__()
        held[stretch] = manager


def _check_for_leak() -> None:
    thread.checking_loop = None
    if any(stretch.may_leak for stretch in thread.held):
        warn_once(
            "a task has paused inside disable_casts(), fp32() or torch.autocast(enabled=False), and the other tasks "
            "of its event loop now share that region. End the region before each `await`, or use asyncio's own loop "
            "and call ampshim.install() before it starts."
        )


def for_script(make: Callable[[], Manager]) -> Manager:
    """A region for a script's own code. What torch.compile traces cannot pause, and cannot use a `Stretch`."""
    return make() if is_compiling() else Stretch(make)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Stop O1's casts in this thread or task. A context manager and a decorator, valid at every level."""
    if current.level.dtype is not None and not current.level.is_o1 and not is_compiling():
        warn_once(
            "amp.disable_casts() changes nothing at O2 and O3, where the weights themselves are 16-bit, so the "
            "code inside can still overflow. To compute in fp32 at every level, use ampshim.fp32()."
        )
    with for_script(uncast):
        yield


# apex's handle has a flag that scripts set by hand. Here it stands for the calling thread's region.
is_active_flag = property(
    lambda handle: thread.region is Region.NORMAL,
    lambda handle, active: None if thread.region is Region.FP32 else switch(Region.NORMAL if active else Region.UNCAST),
)
