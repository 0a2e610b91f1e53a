"""The base of the classes that stand in front of an optimizer."""

from __future__ import annotations

from typing import Any


class OptimizerWrapper:
    """Shares the groups and the state of the optimizer that it holds in the attribute named by `_inner`."""

    _inner = "optimizer"

    @property
    def param_groups(self) -> Any:
        return getattr(self, self._inner).param_groups

    @param_groups.setter
    def param_groups(self, value: Any) -> None:
        getattr(self, self._inner).param_groups = value

    @property
    def state(self) -> Any:
        return getattr(self, self._inner).state

    @state.setter
    def state(self, value: Any) -> None:
        getattr(self, self._inner).state = value

    @property
    def defaults(self) -> Any:
        return getattr(self, self._inner).defaults

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self, self._inner)!r})"
