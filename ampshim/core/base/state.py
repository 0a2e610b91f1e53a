"""What `install` and the last `amp.initialize` set up for the process, and what each thread has overridden."""

from __future__ import annotations

import enum
import itertools
import threading
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager

import torch

from ...patching import Patches
from .compat import TORCH
from .protocols import LossScale, Optimizer, Options


class Region(enum.Enum):
    NORMAL = "outside any region"
    UNCAST = "inside amp.disable_casts()"
    FP32 = "inside ampshim.fp32()"


class Rescue(enum.Enum):
    """What is left of O1's casts in code that has them off, but that stock apex would cast."""

    MIXED = "a call of mixed dtypes runs in the widest"
    WIDENING = "that holds, and so do the fp32 rules"


@dataclass(frozen=True, eq=False)
class Level:
    """The casts that an opt level asks for. With no arguments, it is O0, or amp switched off."""

    # This is the 16-bit type in use.
    dtype: torch.dtype | None = None
    # At O1, casts apply to every call, and not only to those that torch would refuse.
    is_o1: bool = False
    # apex casts CUDA tensors alone. The built-in engine follows a model onto the CPU.
    casts_cpu: bool = False
    # The built-in engine keeps torch's autocast on for these device types.
    autocast: tuple[str, ...] = ()
    patches: Patches = field(default_factory=Patches)
    # A handle knows its level by this, which stays the same when the level's models leave the CPU.
    number: int = field(default_factory=itertools.count().__next__)


class Current:
    """A level is swapped whole, so a thread never sees half of one, and can tell by identity that it is behind."""

    def __init__(self) -> None:
        self.level = Level()
        self.verbosity = 1


class Installation:
    """What `install` was asked for, and all that it changed."""

    def __init__(self) -> None:
        self.active = False
        self.engine: str | None = None
        self.reason = self.vendor = ""
        self.bfloat16 = False
        # The models that amp.initialize is given are compiled.
        self.compiles = False
        # While this holds a watch for an overflow, they run uncompiled, so that it sees each of their modules.
        self.watches: list[object] = []
        # These variables pass the settings on to a child process.
        self.environment: dict[str, str] = {}
        # These are the fixes that are not in force: those that are skipped, not needed, or for the other engine.
        self.left_out: set[str] = set()
        self.patches = Patches()
        # These are called after each amp.initialize.
        self.on_initialize: list[Callable[[list[torch.nn.Module], list[Optimizer], Options], None]] = []
        # These are called when a model first runs in eval() after it has run in train().
        self.on_eval: list[Callable[[], None]] = []
        # These are called with the loss, its scale, and whether the pass overflowed: after each check on the host,
        # and when the host learns that the device has skipped steps.
        self.on_verdict: list[Callable[[torch.Tensor | None, LossScale, bool], None]] = []


class AutogradThreads:
    """The threads that Python did not start, which run a GPU's backward passes. Only torch before 2.3 needs this."""

    def __init__(self) -> None:
        self.region = Region.NORMAL
        # Each backward pass under way has its region here, and the thread that started it.
        self.passes: list[tuple[Region, threading.Thread]] = []
        self._attributes: dict[int, dict[str, object]] = {}

    def admit(self, attributes: dict[str, object]) -> None:
        """The calling thread is one of them, and these are the attributes of its `thread`."""
        attributes["region"] = self.region
        self._attributes[threading.get_ident()] = attributes

    def follow_passes(self) -> None:
        """Put them all in the region of the newest pass that has one."""
        regions = [region for region, _ in list(self.passes) if region is not Region.NORMAL]
        region = regions[-1] if regions else Region.NORMAL
        if region is not self.region:
            self.region = region
            for ident, attributes in list(self._attributes.items()):
                if ident != threading.get_ident():
                    attributes["region"] = region


_thread_numbers = itertools.count()


class Thread(threading.local):
    def __init__(self) -> None:
        # Unlike a thread's ident, this is never given to a later one.
        self.number = next(_thread_numbers)
        self.region = Region.NORMAL
        self.rescue: Rescue | None = None
        # These are the stretches in force, from the outermost, each with the context manager that it has entered.
        self.held: dict[Any, ContextManager[object]] = {}
        # The thread runs a callback of asyncio's loop now, after which the stretches of that callback's task come off.
        self.in_callback = False
        # The thread is compiling or running a model for `compile=True`.
        self.in_compiled_call = False
        # The thread is inside one of torch's clip functions, which has been given the true gradients.
        self.in_clip = False
        # While such a function reads its argument, these are the cycles whose `amp.master_params` has run.
        self.asked_for_clip: list[Any] | None = None
        # This event loop has a check pending, of whether a task has paused inside a region.
        self.checking_loop: object = None
        if TORCH < (2, 3) and isinstance(threading.current_thread(), threading._DummyThread):
            autograd_threads.admit(vars(self))
        # This thread's autocast is set up for this level, and had the settings `autocast_before` until then.
        self.level: Level | None = None
        self.autocast_before: Any = None


current = Current()
installation = Installation()
autograd_threads = AutogradThreads()
thread = Thread()
