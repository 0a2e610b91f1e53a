"""The weights that one optimizer trains, and which of them it updates through an fp32 master."""

from __future__ import annotations

from typing import Mapping

from torch import Tensor

from ..base.compat import NARROW
from ..base.protocols import Optimizer
from .masters import Master, obtain


class Weights:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        # This lists the optimizer, and the wrappers around it, such as LARC, whose methods amp has replaced.
        self.attached: list[Optimizer] = []
        # The full precision of `exact` masters goes into the model's checkpoints.
        self.keeps_masters = self.exact = False
        # The optimizer updates these masters in their weights' place, and the `direct` weights themselves.
        self.masters: list[Master] = []
        self.direct: list[Tensor] = []
        # These are the ids in each group at the last refresh. It is a new list whenever the groups have changed.
        self.listed: list[list[int]] | None = None
        self._frozen: list[Tensor] = []

    def configure(self, *, keeps_masters: bool, exact: bool) -> None:
        self.keeps_masters, self.exact, self.listed = keeps_masters, exact, None
        if not keeps_masters and self.masters:
            self.refresh()

    def in_model(self) -> list[Tensor]:
        return self.direct + [master.param for master in self.masters]

    def updated(self) -> list[Tensor]:
        return self.direct + [master.value for master in self.masters]

    def refresh(self, originals: Mapping[int, Tensor] | None = None) -> None:
        """Follow the optimizer's groups: give each trainable 16-bit weight a master, in the weight's place.

        `originals` has, by a weight's id, its fp32 value from before the model was cast.
        """
        groups = self.optimizer.param_groups
        listed = [list(map(id, group["params"])) for group in groups]
        if listed == self.listed and not (self._frozen and any(param.requires_grad for param in self._frozen)):
            return
        by_value = {id(master.value): master for master in self.masters}
        self.masters, self.direct, self._frozen = [], [], []
        for group in groups:
            params = group["params"]
            for index, param in enumerate(params):
                master = by_value.get(id(param))
                if master is not None and not self.keeps_masters:
                    master.owners.discard(self)
                    params[index], master = self._swap(param, master.param), None
                elif master is None and self.keeps_masters and param.dtype in NARROW:
                    if param.requires_grad:
                        master = obtain(param, self.exact, (originals or {}).get(id(param)))
                        params[index] = self._swap(param, master.value)
                    else:
                        self._frozen.append(param)
                if master is None:
                    self.direct.append(params[index])
                else:
                    master.owners.add(self)
                    master.shared = len(master.owners) > 1
                    self.masters.append(master)
        # A tied weight may be listed twice, and must be unscaled once.
        self.direct = list({id(param): param for param in self.direct}.values())
        self.masters = list({id(master): master for master in self.masters}.values())
        self.listed = [list(map(id, group["params"])) for group in groups]

    def _swap(self, old: Tensor, new: Tensor) -> Tensor:
        """Hand the optimizer's state for one tensor over to the tensor that takes its place."""
        state = getattr(self.optimizer, "state", {})
        if old in state:
            state[new] = entry = state.pop(old)
            for name, item in entry.items() if isinstance(entry, dict) else ():
                if isinstance(item, Tensor) and item.is_floating_point() and name != "step":
                    entry[name] = item.to(new.dtype)
        return new

    def for_pass(self, taken: set[int] | None) -> tuple[list[Tensor], list[Master]]:
        """The direct weights and the masters whose gradients this optimizer is to unscale after the coming pass.

        `taken` has the ids of the weights that other optimizers of the pass see to. This one's are added to it.
        """
        self.refresh()
        for master in self.masters:
            # A weight that was written through `.data` may be on another device, or have another shape.
            if master.snapshot is not None:
                master.catch_up()
        if taken is None:
            return self.direct, self.masters
        direct = [param for param in self.direct if id(param) not in taken]
        masters = [master for master in self.masters if id(master.param) not in taken]
        taken.update(map(id, self.in_model()))
        return direct, masters
