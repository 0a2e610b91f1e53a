"""The built-in O1 in other threads, since torch keeps autocast for each thread."""

from __future__ import annotations

# Python loads this module only on first use, and the table of patches needs it loaded in order to patch it.
import concurrent.futures.thread  # noqa: F401
import os
import sys
import sysconfig
import threading
from pathlib import Path
from traceback import walk_stack

from ...core.base.messages import warn_once
from ...core.base.state import Level, current, installation
from ...core.casts import regions
from ...patching import Args, Function, Kwargs

_PACKAGE = str(Path(__file__).parents[2]) + os.sep


def watch() -> None:
    # A level also ends before each new one, so the threads are looked at only when the change is complete.
    if installation.patches.claim(_tell_of_threads_behind):
        installation.patches.append(installation.on_initialize, _tell_of_threads_behind)
        installation.patches.on_undo(_tell_of_threads_behind)


def run_task(call: Function, task: object, args: Args, kwargs: Kwargs) -> object:
    """A pool's thread may outlive ampshim's patches, so each task leaves autocast as it was before O1."""
    regions.follow_level()
    try:
        return call(*args, **kwargs)
    finally:
        regions.follow_level(Level())


def _tell_of_threads_behind(*_: object) -> None:
    """Only a thread itself can switch its autocast. Those that run nothing but libraries' code are mostly helpers."""
    level, frames = current.level, sys._current_frames()
    # This function's own frame would hold itself, and with it its callers' models.
    del frames[threading.get_ident()]
    libraries = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), _PACKAGE, "<frozen")
    for ident, followed in list(regions.casting_threads.items()):
        is_behind = followed.dtype is not level.dtype or not set(followed.autocast) <= set(level.autocast)
        if is_behind and ident in frames:
            if any(not frame.f_code.co_filename.startswith(libraries) for frame, line in walk_stack(frames[ident])):
                warn_once(
                    "O1 has ended or changed, but a thread that is still running keeps its casts until it calls an "
                    "initialized model. Stop such threads before amp.initialize or ampshim.uninstall()."
                )
