"""A method for one object's attribute, which does not keep that object alive, so that `del` frees it at once."""

from __future__ import annotations

import types
import weakref
from typing import Any

from ...patching import Function


class WeakMethod:
    """It passes for a bound method: schedulers take `step` apart by `__func__` and `__self__`."""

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

    def __call__(*args: Any, **kwargs: Any) -> Any:
        return args[0].__func__(args[0].__self__, *args[1:], **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)

    def __reduce__(self) -> tuple[Function, tuple[object, str]]:
        return getattr, (self.__self__, self.__name__)

    def __deepcopy__(self, memo: object) -> WeakMethod:
        return self
