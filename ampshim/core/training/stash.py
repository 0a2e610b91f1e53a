"""What amp keeps for one optimizer. It is `optimizer._amp_stash`, under the names that apex's has."""

from __future__ import annotations

import weakref
from typing import Any, Mapping

from torch import Tensor

from ..base.compat import NARROW, untracked
from . import masters as master_weights
from .accumulation import DirectGrads, MasterGrads
from .masters import Master
from .unscaling import OverflowCheck, Scale, unscale

everyone: weakref.WeakSet[Stash] = weakref.WeakSet()


class Stash:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        # The optimizer and the wrappers around it, such as LARC, whose methods have been patched.
        self.attached: list[Any] = []
        self.keeps_masters = self.exact = False
        self.masters: list[Master] = []
        self.direct: list[Tensor] = []
        self.direct_grads, self.master_grads = DirectGrads(), MasterGrads()
        # The scaler of the last backward pass, and its number.
        self.scaler: Any = None
        self.loss_id = 0
        # The scaler and number of the pass that overflowed, if the next step must be skipped.
        self.overflow: tuple[Any, int] | None = None
        # The scale of the scale_loss block that is open, until its gradients are unscaled.
        self.block_scale: Scale | None = None
        # The same verdict as a flag on the device, for an optimizer that can skip there.
        self.found_inf: Tensor | None = None
        # The gradients may hold an overflow that no check has reported.
        self.unchecked = False
        self.stepping = self.has_stepped = self.has_new_grads = False
        self.lazy_init_called = self.fused = False
        self._listed: list[list[int]] | None = None
        self._frozen: list[Tensor] = []
        everyone.add(self)

    def configure(self, *, keeps_masters: bool, exact: bool) -> None:
        self.keeps_masters, self.exact, self._listed = keeps_masters, exact, None
        if not keeps_masters and self.masters:
            self.refresh()

    @property
    def already_patched(self) -> bool:
        """apex's name for "the next step will be skipped"."""
        self.read_device_verdict()
        return self.overflow is not None

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.direct_grads.scale is not None or self.master_grads.scale is not None

    def read_device_verdict(self) -> None:
        if self.found_inf is not None and self.found_inf.item():
            self.overflow = self.scaler, self.loss_id
        self.found_inf = None

    def refresh(self, originals: Mapping[int, Tensor] | None = None) -> None:
        """Follow the optimizer's groups: give each trainable 16-bit weight a master, in the weight's place.

        `originals` has, by a weight's id, its fp32 value from before the model was cast.
        """
        groups = self.optimizer.param_groups
        listed = [list(map(id, group["params"])) for group in groups]
        if listed == self._listed and not (self._frozen and any(param.requires_grad for param in self._frozen)):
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
                        master = master_weights.obtain(param, self.exact, (originals or {}).get(id(param)))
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
        self._listed = [list(map(id, group["params"])) for group in groups]
        self.fused = any(group.get("fused") for group in groups)
        self._publish(groups)

    def _swap(self, old: Tensor, new: Tensor) -> Tensor:
        """Hand the optimizer's state for one tensor over to the tensor that takes its place."""
        state = getattr(self.optimizer, "state", {})
        if old in state:
            state[new] = entry = state.pop(old)
            for name, item in entry.items() if isinstance(entry, dict) else ():
                if isinstance(item, Tensor) and item.is_floating_point() and name != "step":
                    entry[name] = item.to(new.dtype)
        return new

    def _publish(self, groups: list[dict[str, Any]]) -> None:
        """The lists that scripts, and apex's compiled FusedSGD, read from a stash."""
        self.lazy_init_called = True
        if not self.keeps_masters:
            self.all_fp16_params = [param for param in self.direct if param.dtype in NARROW]
            self.all_fp32_params = [param for param in self.direct if param.dtype not in NARROW]
            vars(self).pop("fp32_from_fp16_groups", None)
            vars(self).pop("all_fp32_from_fp16_params", None)
            return
        weight_of = {id(master.value): master.param for master in self.masters}
        listed = [group["params"] for group in groups]
        self.fp32_from_fp16_groups = [[p for p in params if id(p) in weight_of] for params in listed]
        self.fp16_groups = [[weight_of[id(p)] for p in params] for params in self.fp32_from_fp16_groups]
        self.fp32_from_fp32_groups = [
            [p for p in params if id(p) not in weight_of and p.dtype not in NARROW] for params in listed
        ]
        self.all_fp16_params = [master.param for master in self.masters]
        self.all_fp32_from_fp16_params = [master.value for master in self.masters]
        self.all_fp32_from_fp32_params = [p for params in self.fp32_from_fp32_groups for p in params]

    def weights(self) -> list[Tensor]:
        """The model's own tensors that this optimizer trains."""
        return self.direct + [master.param for master in self.masters]

    def before_backward(self, scale: Scale, *, delayed: bool, taken: set[int] | None) -> None:
        """`taken` has the weights that another optimizer of the same pass sees to."""
        self.refresh()
        for master in self.masters:
            if master.snapshot is not None:  # the weight may have moved, or have another shape
                master.catch_up()
        direct, masters = self.direct, self.masters
        if taken is not None:
            direct = [param for param in direct if id(param) not in taken]
            masters = [master for master in masters if id(master.param) not in taken]
            taken.update(map(id, self.weights()))
        if direct or not masters:
            self.direct_grads.prepare(direct, scale, delayed=delayed, spoiled=self.overflow is not None)
        if masters:
            self.master_grads.prepare(masters, scale)
        self.has_new_grads = True

    def after_backward(self, check: OverflowCheck | None, *, local: bool = False) -> None:
        """Unscale. After a `local` pass, DDP has yet to reduce the 16-bit gradients, so those stay on the model."""
        with untracked():
            if self.direct_grads.scale is not None:
                self.direct_grads.finish(check)
            if self.master_grads.scale is not None and not local:
                self.master_grads.finish(check)
            if check is not None and self.unchecked and self.overflow is None:
                totals = [tensor.grad for tensor in self.direct + [master.value for master in self.masters]]
                unscale(totals, 1.0, check)
        self.unchecked, self.block_scale = check is None, None

    def release_master_grads(self) -> None:
        """A step uses up the masters' gradients, as in apex. A shared one's waits for the other optimizer."""
        for master in self.masters:
            master.has_new_grad = False
            if not master.shared:
                master.value.grad = None
