"""fp32 master copies of 16-bit weights, which follow whatever else is written to those weights."""

from __future__ import annotations

import functools
import weakref
from typing import Sequence

import torch
from torch import Tensor

from ..base.compat import copy_each, raw_data, untracked

# A Master holds its weight, so the id stays unique.
_by_param: weakref.WeakValueDictionary[int, Master] = weakref.WeakValueDictionary()
# With one object for each device, devices can be compared by identity.
_one_of = functools.lru_cache(maxsize=None)(torch.device)


class Layout:
    """How a master's gradient lies in a flat buffer. `length` includes the padding that follows it."""

    def __init__(self, value: Tensor) -> None:
        self.shape, self.strides, self.device = tuple(value.shape), value.stride(), _one_of(value.device)
        # CUDA's multi-tensor kernels load four elements at a time, from aligned addresses.
        self.padding = -value.numel() % 4
        self.length = value.numel() + self.padding


class Master:
    """A 16-bit `param` and the fp32 `value` that optimizers update in its place.

    An in-place write to the weight raises its version. A write through `.data` does not, so taking `.data`
    leaves a snapshot here, which `catch_up` compares with the weight.
    """

    def __init__(self, param: Tensor, value: Tensor, exact: bool) -> None:
        self.param, self.value = param, value
        # An exact master's full precision goes into the model's checkpoints. Those of apex hold the rounded weight.
        self.exact = exact
        self.version = param._version
        # Collectives do not raise the version either, and ranks often broadcast weights before the first step.
        # This one snapshot of the whole model waits on the host, or the GPU's allocator would keep room for it.
        self.snapshot: Tensor | None = raw_data(param).to("cpu" if param.is_cuda else param.device, copy=True)
        self.aliases: list[weakref.ref[Tensor]] = []
        # These are the Weights of the optimizers that update it. It is shared once there have been two.
        self.owners: weakref.WeakSet[object] = weakref.WeakSet()
        self.shared = False
        self.layout = Layout(value)
        # This says whether a pass has added to the master's gradient since the last step.
        self.has_new_grad = False
        _by_param[id(param)] = self

    def expose(self, alias: Tensor) -> None:
        """Someone holds `alias`, through which the weight can change unseen for as long as it lives."""
        if self.snapshot is None:
            if self.param._version != self.version:
                self.catch_up()
            self.snapshot = raw_data(self.param).clone()
        self.aliases = [ref for ref in self.aliases if ref() is not None] + [weakref.ref(alias)]

    def catch_up(self) -> None:
        """Take over the elements of the weight that were written, and keep full precision in the others."""
        weight, value, snapshot = raw_data(self.param), self.value.detach(), self.snapshot
        if value.shape != weight.shape:
            self.value.grad = None
            self.value.data = weight.to(torch.float32, copy=True)
        else:
            if value.device != weight.device or value.stride() != weight.stride():
                self.value.grad = None
                self.value.data = value = torch.empty_like(weight, dtype=torch.float32).copy_(value)
            unchanged = weight == value.to(weight.dtype)
            if snapshot is not None and snapshot.shape == weight.shape:
                unchanged |= weight == snapshot.to(weight)
            value.copy_(torch.where(unchanged, value, weight.float()))
        self.layout = Layout(self.value)
        self._mark_current()

    def load(self, source: Tensor) -> None:
        """The weight has just been loaded from `source`."""
        if source.shape != self.param.shape:
            return
        if self.exact and source.shape == self.value.shape:
            self.value.detach().copy_(source.detach())
            self._mark_current()
        else:
            self.snapshot = None
            self.catch_up()

    def _mark_current(self) -> None:
        self.version = self.param._version
        self.aliases = [ref for ref in self.aliases if ref() is not None]
        self.snapshot = raw_data(self.param).clone() if self.aliases else None


def find(param: Tensor) -> Master | None:
    return _by_param.get(id(param))


def obtain(param: Tensor, exact: bool, value: Tensor | None = None) -> Master:
    """The weight's master, which all of its optimizers share. A new one starts from `value`, or from the weight."""
    return find(param) or Master(param, (raw_data(param).float() if value is None else value).requires_grad_(), exact)


def catch_up(masters: Sequence[Master]) -> None:
    for master in masters:
        if master.snapshot is not None or master.param._version != master.version:
            master.catch_up()


def copy_to_model(masters: Sequence[Master]) -> None:
    # The weights keep their versions, as in apex: scripts step one network between another's forward and backward.
    # CUDA's foreach kernels raise the version of whatever they write, so they are given aliases with their own.
    with untracked():
        copy_each([raw_data(master.param) for master in masters], [master.value for master in masters])
    for master in masters:
        if master.snapshot is not None:
            master.snapshot = raw_data(master.param).clone()


def full_precision(tensor: Tensor) -> Tensor:
    """A new fp32 tensor with the best value known for a 16-bit weight or buffer."""
    master = find(tensor)
    if master is None or not master.exact:
        return raw_data(tensor).float()
    catch_up([master])
    return master.value.detach().clone()
