"""The weights that one optimizer trains, and which of them it updates through an fp32 master."""

from __future__ import annotations

import weakref
from typing import Mapping

from torch import Tensor

from ..base.compat import NARROW, is_lazy
from ..base.protocols import Optimizer
from ..base.weak import WeakList
from ..copies import refusals
from ..copies.masters import Master, obtain
from ..copies.mirror import Mirror


class Weights:
    def __init__(self, optimizer: Optimizer) -> None:
        # The optimizer holds this object, so references back to it are weak, and `del` frees the weights at once.
        self.find_optimizer = weakref.ref(optimizer)
        # This lists the optimizer, and the wrappers around it, such as LARC, whose methods amp has replaced.
        self.attached: WeakList[Optimizer] = WeakList()
        # One of those has a step that is neither torch's nor apex's, and may itself write to the model.
        self.has_custom_step = False
        # This counts the steps that a wrapper has passed on.
        self.inner_steps = 0
        # The optimizer was set up for a dynamic loss scale.
        self.expects_checks = False
        self.mirror = Mirror()
        # The full precision of `exact` masters goes into the model's checkpoints.
        self.keeps_masters = self.exact = False
        # The optimizer updates these masters in their weights' place, and the `direct` weights themselves.
        self.masters: list[Master] = []
        self.direct: list[Tensor] = []
        # These are the ids in each group at the last refresh. It is a new list whenever the groups have changed.
        self.listed: list[list[int]] | None = None
        self._frozen: list[Tensor] = []

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self.find_optimizer()
        assert optimizer is not None
        return optimizer

    def configure(self, *, keeps_masters: bool, exact: bool) -> None:
        self.keeps_masters, self.exact, self.listed = keeps_masters, exact, None
        if not keeps_masters and self.masters:
            self.refresh()

    def reserve(self, originals: Mapping[int, Tensor]) -> None:
        """Make masters that wait outside the groups until first use.

        `originals` has, by a weight's id, its fp32 value from before the model was cast.
        """
        for param in in_groups(self.optimizer) if self.keeps_masters else ():
            if param.dtype in NARROW and _can_learn(param):
                self.masters.append(obtain(param, self.exact, originals.get(id(param))))

    def in_model(self) -> list[Tensor]:
        direct = in_groups(self.optimizer) if self.listed is None else self.direct
        return direct + [master.param for master in self.masters]

    def updated(self) -> list[Tensor]:
        return self.direct + [master.value for master in self.masters]

    def refresh(self) -> None:
        """Follow the optimizer's groups: give each trainable 16-bit weight a master, in the weight's place."""
        groups = self.optimizer.param_groups
        listed = [list(map(id, group["params"])) for group in groups]
        if listed == self.listed and not (self._frozen and any(map(_can_learn, self._frozen))):
            return
        refusals.check_weights(in_groups(self.optimizer) if self.keeps_masters else ())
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
                    if _can_learn(param):
                        master = obtain(param, self.exact)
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
        is_first_use, self.listed = self.listed is None, [list(map(id, group["params"])) for group in groups]
        self.mirror.hold(self.masters)
        # Masters that were made earlier start from what the weights hold now, as apex's would.
        if is_first_use and by_value:
            self.mirror.take()

    def _swap(self, old: Tensor, new: Tensor) -> Tensor:
        """Hand the optimizer's state for one tensor over to the tensor that takes its place."""
        for optimizer in self.attached.alive():
            state = getattr(optimizer, "state", None)
            if isinstance(state, dict) and old in state:
                state[new] = entry = state.pop(old)
                for name, item in entry.items() if isinstance(entry, dict) else ():
                    if isinstance(item, Tensor) and item.is_floating_point() and name != "step":
                        entry[name] = item.to(new.dtype)
        return new

    def swap_late_state(self) -> None:
        """A wrapper that amp meets only now may have made its state while the groups still listed the weights."""
        for master in self.masters if self.listed is not None else ():
            self._swap(master.param, master.value)

    def for_pass(self, taken: set[int] | None) -> tuple[list[Tensor], list[Master]]:
        """The direct weights and the masters whose gradients this optimizer is to unscale after the coming pass.

        `taken` has the ids of the weights that other optimizers of the pass see to. This one's are added to it.
        """
        self.refresh()
        if self.masters:
            self.mirror.before_pass()
        if taken is None:
            return self.direct, self.masters
        direct = [param for param in self.direct if id(param) not in taken]
        masters = [master for master in self.masters if id(master.param) not in taken]
        taken.update(map(id, self.in_model()))
        return direct, masters


def in_groups(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _can_learn(param: Tensor) -> bool:
    return param.requires_grad and not is_lazy(param)
