"""Reaching into the real apex.amp, once it is imported."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ..patching import Args, Function, Kwargs


def amp(name: str = "") -> Any:
    """A module of apex.amp. By attribute, some are shadowed: `apex.amp._amp_state` is an object."""
    return sys.modules[f"apex.amp.{name}" if name else "apex.amp"]


def amp_state() -> Any:
    return amp("_amp_state")._amp_state


def by_name(function: Function, args: Args, kwargs: Kwargs) -> Kwargs:
    """A call's arguments by name. ROCm's fork has more of them, in the middle."""
    bound = inspect.signature(inspect.unwrap(function)).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
