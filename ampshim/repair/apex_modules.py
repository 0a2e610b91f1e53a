"""Reaching into the real apex.amp, once it is imported."""

from __future__ import annotations

import inspect
import sys
from typing import Any, Callable

from ..patching import Patches


def amp(name: str = "") -> Any:
    """A module of apex.amp. By attribute, some are shadowed: `apex.amp._amp_state` is an object."""
    return sys.modules[f"apex.amp.{name}" if name else "apex.amp"]


def amp_state() -> Any:
    return amp("_amp_state")._amp_state


def wrap_public(patches: Patches, module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a function that apex.amp also exports, and that a script may have imported already."""
    original = getattr(amp(module), name)
    patches.wrap(amp(module), name, wrapper)
    patches.rebind([(original, getattr(amp(module), name))])


def by_name(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name. ROCm's fork has more of them, in the middle."""
    bound = inspect.signature(inspect.unwrap(function)).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
