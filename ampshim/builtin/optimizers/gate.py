"""Making a step change nothing if a flag on the device says that its gradients overflowed."""

from __future__ import annotations

from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from .packing import Packed
from .step_counts import Count

Number = Union[float, Tensor]


class Counted(NamedTuple):
    steps: int | Count
    # This is the first moment's bias correction.
    correction: Number
    # Both corrections together multiply the second moment's root by this.
    factor: Number


class Gate:
    """For one step. The arithmetic always runs, and in a skipped step it multiplies by one and adds zero.

    Without a flag, the host has let the step through, and each method hands back what it is given.
    """

    def __init__(self, flag: Tensor | None) -> None:
        self._skips = None if flag is None else flag != 0
        # Groups mostly agree in their counts and options, and then share these launches.
        self._known: dict[object, Any] = {}

    def choose(self, usual: Number, if_skipped: Number) -> Any:
        skips = self._skips
        if skips is None:
            return usual
        if isinstance(usual, Tensor):
            return torch.where(skips.to(usual.device) if usual.dim() else skips, if_skipped, usual)
        key = usual, if_skipped
        if key not in self._known:
            self._known[key] = skips.new_full((), usual, dtype=torch.float64).masked_fill_(skips, if_skipped)
        return self._known[key]

    def cleared(self, tensors: list[Tensor] | Packed) -> list[Tensor]:
        """The tensors' values, or zeros in a skipped step. A product would not do, since inf times zero is NaN."""
        if self._skips is None:
            return tensors.tensors if isinstance(tensors, Packed) else tensors
        packed = tensors if isinstance(tensors, Packed) else Packed(tensors)
        return packed.apply("masked_fill_", self._skips.to(packed.tensors[0].device), 0)

    def count(self, before: int | Count, betas: tuple[float, ...] | None) -> Counted:
        """Count this step, unless it is skipped. The `betas` are None where there is no bias correction."""
        key = "count", (id(before),) if isinstance(before, Count) else before, betas
        if key not in self._known:
            # The entry holds `before`, so that no other object gets its id.
            self._known[key] = self._count(before, betas), before
        counted: Counted = self._known[key][0]
        return counted

    def _count(self, before: int | Count, betas: tuple[float, ...] | None) -> Counted:
        skips = self._skips
        # The corrections are those of a step that runs. With a count of zero, they would divide by zero.
        step: Any = before.tensor + 1 if isinstance(before, Count) and skips is not None else int(before) + 1
        first, second = (1.0, 1.0) if betas is None else (1 - beta**step for beta in betas)
        if skips is not None:
            step = Count(step - skips.double())
        return Counted(step, first, first / second**0.5)
