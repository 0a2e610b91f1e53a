"""Making a step change nothing if a flag on the device says that its gradients overflowed."""

from __future__ import annotations

from typing import Any, Callable, TypeVar, Union

import torch
from torch import Tensor

from ...core.base.protocols import Group
from .packing import Packed
from .step_counts import Count

Number = Union[float, Tensor]
T = TypeVar("T")


class Gate:
    """For one step. The arithmetic always runs, and in a skipped step it multiplies by one and adds zero.

    Without a flag, the host has let the step through, and numbers stay on the host.
    """

    def __init__(self, flag: Tensor | None) -> None:
        self.flag = flag
        self._known: dict[object, Any] = {}

    def _once(self, compute: Callable[..., T], *inputs: object) -> T:
        """Groups mostly agree in their counts and options, and then share these launches."""
        key = (compute, *[(id(each),) if isinstance(each, (Tensor, Count)) else each for each in inputs])
        if key not in self._known:
            # The entry holds the inputs, so that no other object gets their ids.
            self._known[key] = compute(*inputs), inputs
        result: T = self._known[key][0]
        return result

    def _skips(self, beside: Tensor) -> Tensor:
        return self._once(_is_set, self.flag).to(beside.device)

    def flag_beside(self, tensor: Tensor) -> Tensor | None:
        return None if self.flag is None else self.flag.to(tensor.device)

    def choose(self, usual: Number, if_skipped: Number) -> Any:
        if self.flag is None:
            return usual
        skips = self._skips(usual if isinstance(usual, Tensor) and usual.dim() else self.flag)
        return self._once(_choose, skips, usual, if_skipped)

    def cleared(self, tensors: list[Tensor] | Packed) -> list[Tensor]:
        """The tensors' values, or zeros in a skipped step. A product would not do, since inf times zero is NaN."""
        if self.flag is None:
            return tensors.tensors if isinstance(tensors, Packed) else tensors
        packed = tensors if isinstance(tensors, Packed) else Packed(tensors)
        return packed.apply("masked_fill_", self._skips(packed.tensors[0]), 0)

    def count(self, before: int | Count) -> tuple[Number, int | Count]:
        """The number that this step has if it runs, and the count after it, which a skipped step leaves as it was."""
        return self._once(_count, before, self.flag)

    def corrections(self, step: Number, group: Group) -> tuple[Number, Number]:
        """The first moment's bias correction, and the factor that both put on the second moment's root."""
        return self._once(_corrections, step, *group["betas"]) if group["bias_correction"] else (1.0, 1.0)


def _is_set(flag: Tensor) -> Tensor:
    return flag != 0


def _choose(skips: Tensor, usual: Number, if_skipped: Number) -> Tensor:
    if isinstance(usual, Tensor):
        return torch.where(skips, if_skipped, usual)
    return skips.new_full((), usual, dtype=torch.float64).masked_fill_(skips, if_skipped)


def _count(before: int | Count, flag: Tensor | None) -> tuple[Number, int | Count]:
    if flag is None:
        return int(before) + 1, int(before) + 1
    if isinstance(before, Count):
        step = before.tensor.to(flag.device) + 1
    else:
        step = flag.new_full((), int(before) + 1, dtype=torch.float64)
    return step, Count(step - flag)


def _corrections(step: Number, *betas: float) -> tuple[Number, Number]:
    first, second = (1 - beta**step for beta in betas)
    return first, first / second**0.5
