"""What the last `amp.initialize` set up for the process, and what each thread has overridden."""

from __future__ import annotations

import enum
import threading
from typing import Any, Callable

import torch

from ...patching import Patches
from .compat import TORCH


class Region(enum.Enum):
    NORMAL = enum.auto()
    UNCAST = enum.auto()  # inside amp.disable_casts()
    FP32 = enum.auto()  # inside ampshim.fp32()


class Run:
    """The level in force."""

    def __init__(self) -> None:
        # The 16-bit type in use. None at O0, with amp off, and before initialize.
        self.dtype: torch.dtype | None = None
        # Casts apply to every call, as at O1, and not only to those that torch would refuse.
        self.ambient = False
        # The device types on which the built-in engine keeps torch's autocast on.
        self.autocast: tuple[str, ...] = ()
        # apex casts CUDA tensors alone. The built-in engine follows a model onto the CPU.
        self.casts_cpu = False
        self.verbosity = 1
        # Counts the changes to these settings, so that a thread can tell that it is behind.
        self.epoch = 0
        self.levels_ended = 0
        self.patches = Patches()

    def stop(self) -> None:
        self.dtype, self.ambient, self.autocast, self.casts_cpu = None, False, (), False
        self.epoch += 1
        self.levels_ended += 1
        self.patches.undo()


class Installation:
    """What `install` was asked for, and all that it changed."""

    def __init__(self) -> None:
        self.active = False
        self.bfloat16 = False
        self.skipped: frozenset[str] = frozenset()
        self.patches = Patches()
        # Called with (models, optimizers, options) after each amp.initialize.
        self.on_initialize: list[Callable[..., None]] = []
        # Called with (loss, scaler, overflowed) after each backward pass that was checked.
        self.on_verdict: list[Callable[..., None]] = []


class AutogradThreads:
    """The threads that Python did not start. On a GPU, they run the backward passes. Used before torch 2.3."""

    def __init__(self) -> None:
        self.region = Region.NORMAL
        self._attributes: dict[int, dict[str, Any]] = {}

    def admit(self, attributes: dict[str, Any]) -> None:
        """The calling thread is one of them, and these are the attributes of its `thread`."""
        attributes["region"] = self.region
        self._attributes[threading.get_ident()] = attributes

    def switch(self, region: Region) -> None:
        self.region = region
        for ident, attributes in list(self._attributes.items()):
            if ident != threading.get_ident():
                attributes["region"] = region


class Thread(threading.local):
    def __init__(self) -> None:
        self.region = Region.NORMAL
        if TORCH < (2, 3) and isinstance(threading.current_thread(), threading._DummyThread):
            autograd_threads.admit(vars(self))
        self.epoch = -1
        # The autocast settings that this thread had before the built-in engine changed them.
        self.autocast_before: Any = None


run = Run()
installation = Installation()
autograd_threads = AutogradThreads()
thread = Thread()
