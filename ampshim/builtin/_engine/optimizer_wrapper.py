"""The base of the classes that stand in front of an optimizer."""

from __future__ import annotations

from torch import Tensor

from ...core.base.protocols import Group, State


class OptimizerWrapper:
    """Shares the groups and the state of the optimizer that it holds in the attribute named by `_inner`."""

    _inner = "optimizer"

    @property
    def param_groups(self) -> list[Group]:
        return getattr(self, self._inner).param_groups

    @param_groups.setter
    def param_groups(self, value: list[Group]) -> None:
        getattr(self, self._inner).param_groups = value

    @property
    def state(self) -> dict[Tensor, State]:
        return getattr(self, self._inner).state

    @state.setter
    def state(self, value: dict[Tensor, State]) -> None:
        getattr(self, self._inner).state = value

    @property
    def defaults(self) -> Group:
        return getattr(self, self._inner).defaults

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self, self._inner)!r})"
