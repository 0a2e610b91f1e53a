"""Holding objects without keeping them alive, so that `del` frees a model or an optimizer at once."""

from __future__ import annotations

import inspect
import types
import weakref
from typing import Any, Generic, TypeVar

from ...patching import Function

Item = TypeVar("Item")


class WeakList(Generic[Item]):
    """Unlike a WeakSet, it keeps its order, and one thread may read it while another adds to it."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[Item]] = []

    def add(self, item: Item) -> None:
        self.references.append(weakref.ref(item, self.references.remove))

    def alive(self) -> list[Item]:
        return [item for item in [reference() for reference in self.references[:]] if item is not None]


class WeakMethod:
    """A method for one object's attribute. It passes for a bound one: schedulers take `step` apart."""

    def __init__(self, function: Function, owner: object) -> None:
        self.__func__, self._owner = function, weakref.ref(owner)

    @property
    def __self__(self) -> object:
        owner = self._owner()
        if owner is None:
            raise ReferenceError(f"The optimizer was deleted before its {self.__name__}() ran. Keep a reference to it.")
        return owner

    @property
    def __wrapped__(self) -> Function:
        return types.MethodType(self.__func__, self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __call__(*args: Any, **kwargs: Any) -> Any:
        self = args[0]
        return self.__func__(self.__self__, *args[1:], **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)

    def __reduce__(self) -> tuple[Function, tuple[object, str]]:
        return getattr, (self.__self__, self.__name__)

    def __deepcopy__(self, memo: object) -> WeakMethod:
        return self
