"""The base of the classes that stand in front of an optimizer."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...core.base.protocols import Group, State


def _shared(name: str) -> Any:
    return property(
        lambda self: getattr(getattr(self, self._inner), name),
        lambda self, value: setattr(getattr(self, self._inner), name, value),
    )


class OptimizerWrapper:
    """Shares the groups and the state of the optimizer that it holds in the attribute named by `_inner`."""

    _inner = "optimizer"

    param_groups: list[Group] = _shared("param_groups")
    state: dict[Tensor, State] = _shared("state")
    defaults: Group = _shared("defaults")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self, self._inner)!r})"
