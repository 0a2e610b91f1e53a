"""The helpers of apex's `_initialize` that scripts call."""

from __future__ import annotations

from typing import Any, Callable

from ...core.base.containers import map_nested
from ...core.forward import to_dtype as to_type

__all__ = ["applier", "to_type"]


def applier(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to every tensor inside `value`."""
    return map_nested(fn, value)
