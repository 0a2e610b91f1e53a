"""Stretches of one thread's code in which the casts change."""

from __future__ import annotations

import contextlib
from typing import Iterator, List, Sequence, Tuple

import torch

from ..base.compat import autocast_dtype, autocast_enabled, is_compiling, set_autocast_dtype, set_autocast_enabled
from ..base.messages import warn_once
from ..base.state import Level, Region, current, thread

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
    thread.level = level = level or current.level
    if thread.autocast_before is not None:
        restore_autocast(thread.autocast_before)
        thread.autocast_before = None
    if level.autocast and level.dtype is not None:
        thread.autocast_before = read_autocast(level.autocast)
        # torch's cache serves stale weights, and casts made under no_grad, until a `with autocast` block ends.
        torch.set_autocast_cache_enabled(False)
        for device in level.autocast:
            set_autocast_dtype(device, level.dtype)
            set_autocast_enabled(device, thread.region is Region.NORMAL)


def switch(region: Region) -> None:
    thread.region = region
    for device in current.level.autocast:
        set_autocast_enabled(device, region is Region.NORMAL)


class inside:
    """Enter a region. `also_autocast` names devices on which the user's own autocast must stop as well."""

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
            follow_level()


def uncast() -> inside:
    """Stop O1's casts. An enclosing fp32() region stays in force."""
    return inside(Region.FP32 if thread.region is Region.FP32 else Region.UNCAST)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Stop O1's casts in this thread. A context manager and a decorator, valid at every level."""
    if current.level.dtype is not None and not current.level.is_o1 and not is_compiling():
        warn_once(
            "amp.disable_casts() changes nothing at O2 and O3, where the weights themselves are 16-bit, so the "
            "code inside can still overflow. To compute in fp32 at every level, use ampshim.fp32()."
        )
    with uncast():
        yield


# apex's handle has a flag that scripts set by hand. Here it stands for the calling thread's region.
is_active_flag = property(
    lambda handle: thread.region is Region.NORMAL,
    lambda handle, active: None if thread.region is Region.FP32 else switch(Region.NORMAL if active else Region.UNCAST),
)
