"""What the built-in engine needs from `install` to `uninstall`, at any level."""

from __future__ import annotations

from ..patching import Patches
from . import ambient, level, registries
from .amp._amp_state import _amp_state
from .amp.handle import NoOpHandle


def prepare(patches: Patches) -> None:
    ambient.reach_threads(patches)
    ambient.keep_pickles_plain(patches)
    patches.on_undo(_forget)


def _forget() -> None:
    registries.reset()
    level.registered.clear()
    vars(_amp_state).clear()
    vars(_amp_state).update(vars(type(_amp_state)()), handle=NoOpHandle())
