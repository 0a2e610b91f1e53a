"""A dict or a list that holds a tensor to cast goes into `forward` as a copy. What is added to that comes back out."""

from __future__ import annotations

import weakref
from collections import UserDict
from typing import Any

from torch import Tensor

from ...patching import MISSING, Function
from ..base.compat import is_compiling
from ..base.containers import map_nested, tensors_in
from ..base.messages import warn_once

# These tensors came out of a `forward`. When a batch is used again, the next call may replace them.
_made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Copied:
    """The caller's container, the copy that `forward` gets, and what that held at first."""

    def __init__(self, original: Any, copy: Any) -> None:
        self.original, self.copy, self.before = original, copy, _items(copy)
        theirs = _items(original)
        cast = [item for key, item in self.before.items() if isinstance(item, Tensor) and item is not theirs.get(key)]
        self.versions = [] if is_compiling() else [(item, _version(item)) for item in cast]

    def write_back(self, widen: Function, result: object) -> None:
        now, before, theirs = _items(self.copy), self.before, _items(self.original)
        changed = [key for key, item in now.items() if item is not before.get(key, MISSING)]
        # A replacement is built on the rounded tensor, so it must not displace the caller's own, such as a target.
        kept = [key for key in changed if key in before and _is_callers(theirs.get(key), before[key])]
        is_list = isinstance(self.original, list)
        if is_list and len(now) != len(before) and any(key in before for key in changed):
            kept = changed
        for key in [key for key in changed if key not in kept]:
            item = map_nested(widen, now[key])
            if is_list and key not in before:
                self.original.append(item)
            else:
                self.original[key] = item
            if not is_compiling():
                _made.update({id(tensor): tensor for tensor in tensors_in(item)})
        if is_compiling() or any(each is self.copy for each in (result if type(result) is tuple else [result])):
            return
        removed = any(key not in now for key in before)
        if kept or removed or any(_version(item) != version for item, version in self.versions):
            warn_once(
                "forward has changed or removed an item of a dict or a list that it was given. At O2 and O3 it gets a "
                "16-bit copy, so only what it adds reaches the caller. If the caller needs the change, return it."
            )


def find_copies(original: Any, cast: Any) -> list[Copied]:
    """The containers that were copied when `original` was cast."""
    if cast is original or type(cast) is not type(original) or not isinstance(cast, (dict, UserDict, list, tuple)):
        return []
    ours, theirs = _items(cast), _items(original)
    inner = [each for key, item in ours.items() for each in find_copies(theirs.get(key), item)]
    return [*inner, Copied(original, cast)] if isinstance(cast, (dict, UserDict, list)) else inner


def _items(container: Any) -> dict[Any, Any]:
    """What the container stores. Its own __getitem__ may make a new object each time."""
    stored = container.data if isinstance(container, UserDict) else container
    return dict(dict.items(stored) if isinstance(stored, dict) else enumerate(stored))


def _version(tensor: Tensor) -> int:
    return 0 if getattr(tensor, "is_inference", bool)() else tensor._version


def _is_callers(item: object, cast: object) -> bool:
    """Whether the item was cast on its way in, and is not a result of an earlier call."""
    return item is not cast and (is_compiling() or any(_made.get(id(each)) is not each for each in tensors_in(item)))
