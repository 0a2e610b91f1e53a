"""The one way to put a level in force, and to end it."""

from __future__ import annotations

from ..base.state import Level, current
from ..casts import weight_cache
from ..casts.regions import follow_level
from .applying import apply
from .rows import When


def start(level: Level) -> None:
    """End the level in force, with all of its patches, and start this one."""
    ended, current.level = current.level, level
    ended.patches.undo()
    weight_cache.clear()
    if level.dtype is not None:
        if level.is_o1:
            apply(When.FIRST_O1)
        apply(When.O1 if level.is_o1 else When.O2_O3, level.patches)
        apply(When.ANY_LEVEL, level.patches)
    follow_level()


def stop() -> None:
    start(Level())
