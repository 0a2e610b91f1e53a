"""Running a supplied class's code on an instance of real apex's class of the same name."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

T = TypeVar("T")


def real(module: str, name: str) -> Any:
    """Real apex's class or function. None if this apex lacks it, or a supplied one has taken its place."""
    found = getattr(sys.modules.get(module), name, None)
    return found if found is not None and found.__module__ == module else None


def twin(instance: Any, supplied: type[T]) -> T:
    """An instance of the supplied class that shares every attribute with this one.

    Call methods through the class, because amp keeps its own `step` and `forward` among those attributes.
    """
    result = object.__new__(supplied)
    object.__setattr__(result, "__dict__", vars(instance))
    return result
