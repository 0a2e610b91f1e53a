"""A group's "step" while only the device knows how many steps were skipped.

Scripts compute learning rates from that number, and save it, so it must be exact whenever they look, and an int. The
group cannot become a cleverer kind of dict, because it is the script's own. So its key notices a look-up, and reads
the count back then.
"""

from __future__ import annotations

import numbers
import operator
import weakref
from typing import Any, Callable

from torch import Tensor

from ...core.base.protocols import Group, Optimizer


class Count:
    """The value under that key. A script meets it only among a group's items, and there it acts as its number."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._number: int | None = None

    def __index__(self) -> int:
        if self._number is None:
            self._number = int(self.tensor)
        return self._number

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (self.__index__(),)


def _on_the_number(function: Callable[..., object]) -> Callable[..., object]:
    return lambda count, *others: function(count.__index__(), *others)


def _swapped(function: Callable[..., object]) -> Callable[..., object]:
    return lambda number, other: function(other, number)


numbers.Integral.register(Count)
for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(Count, f"__{_name}__", _on_the_number(getattr(operator, _name)))
    setattr(Count, f"__r{_name}__", _on_the_number(_swapped(getattr(operator, _name))))
for _name in "eq ne lt le gt ge neg abs".split():
    setattr(Count, f"__{_name}__", _on_the_number(getattr(operator, _name)))
for _function in (bool, int, float, round, hash, repr, format):
    setattr(Count, f"__{_function.__name__}__", _on_the_number(_function))


class _Key(str):
    """A dict compares this with the "step" that it is asked for, and only then fetches the value."""

    # A strong reference would keep the weights alive until the garbage collector runs.
    find_optimizer: Callable[[], Optimizer | None]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal, optimizer = str.__eq__(self, other), self.find_optimizer()
        if is_equal is True and optimizer is not None:
            for group in optimizer.param_groups:
                key = _key(group)
                if type(key) is _Key:
                    group[key] = int(group[key])
        return is_equal

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, ("step",)


def _key(group: Group) -> str:
    return next((key for key in group if type(key) is _Key), "step")


def peek(group: Group) -> Any:
    """The group's count, with no sync: a number, a Count, or None before the first step."""
    return group.get(_key(group))


def store(optimizer: Optimizer, group: Group, count: int | Count) -> None:
    old, new = _key(group), _Key("step") if isinstance(count, Count) else "step"
    if type(old) is not type(new):
        group.pop(old, None)
        old = new
    if isinstance(old, _Key):
        old.find_optimizer = weakref.ref(optimizer)
    group[old] = count


def read_back(optimizer: Optimizer) -> None:
    """Leave nothing of this module in the groups, so that they can be stored."""
    for group in optimizer.param_groups:
        if type(_key(group)) is _Key:
            store(optimizer, group, int(peek(group)))
