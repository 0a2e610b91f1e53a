"""What the built-in engine needs from `install` to `uninstall`, at any level."""

from __future__ import annotations

from ...patching import Patches
from ..amp._amp_state import _amp_state
from ..amp.handle import NoOpHandle
from . import backward, levels, registries


def prepare(patches: Patches) -> None:
    backward.reach_threads(patches)
    backward.keep_pickles_plain(patches)
    patches.on_undo(_forget)


def _forget() -> None:
    registries.reset()
    levels.registered.clear()
    vars(_amp_state).clear()
    vars(_amp_state).update(vars(type(_amp_state)()), handle=NoOpHandle())
