"""fp32 master copies of 16-bit weights, and the record by which a write to either of the two is told apart."""

from __future__ import annotations

import functools
import itertools
import weakref

import torch
from torch import Tensor

from ..base.compat import Mark, is_as_marked, is_marked
from ..base.protocols import Scale
from .records import MOST_COPIED, bookkeeping, column_sums, differs, has_moved

# The key is the weight's id. A Master holds its weight, so the id stays unique.
by_weight: weakref.WeakValueDictionary[int, Master] = weakref.WeakValueDictionary()
# With one object for each device, devices can be compared by identity.
_one_of = functools.lru_cache(maxsize=None)(torch.device)


class Layout:
    """How a master, or its gradient, lies in a flat buffer. `length` includes the padding that follows it."""

    def __init__(self, value: Tensor, weight_dtype: torch.dtype) -> None:
        self.shape, self.strides, self.device = tuple(value.shape), value.stride(), _one_of(value.device)
        self.weight_dtype = weight_dtype
        # CUDA's multi-tensor kernels load four elements at a time, from aligned addresses.
        self.padding = -value.numel() % 4
        self.length = value.numel() + self.padding


def flat_buffer(layouts: list[Layout], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Zeros, and a view of them for each layout."""
    starts = [0, *itertools.accumulate(layout.length for layout in layouts)]
    flat = torch.zeros(starts[-1], dtype=dtype, device=layouts[0].device)
    return flat, [flat.as_strided(each.shape, each.strides, start) for each, start in zip(layouts, starts)]


class Master:
    """A 16-bit `param` and the fp32 `value` that optimizers update in its place. A script may write to either.

    The record says what the weight held when the two last agreed. An element of the weight that differs both from the
    record and from the rounded master was written, and wins. Everywhere else the master wins, and keeps its precision.
    """

    def __init__(self, param: Tensor, value: Tensor, exact: bool) -> None:
        self.param, self.value = param, value
        # An exact master's full precision goes into the model's checkpoints. Those of apex hold the rounded weight.
        self.exact = exact
        self.layout = Layout(value, param.dtype)
        # The master had this version when the weight last got its value.
        self.given_version = value._version
        # This is where the weight lay when `follow` last ran.
        self.place: object = None
        # The record is a `snapshot` of a small weight. A large one has `sums`, and a snapshot only if it is given one.
        with bookkeeping():
            rounded = self.rounded()
            is_small = value.numel() <= MOST_COPIED
            self.snapshot: Tensor | None = rounded if is_small else None
            self.sums: Tensor | None = None if is_small else column_sums(rounded)
        # These are the Weights of the optimizers that update it. It is shared once there have been two.
        self.owners: weakref.WeakSet[object] = weakref.WeakSet()
        self.shared = False
        # This says whether a pass has added to the master's gradient since the last step.
        self.has_new_grad = False
        # This marks the weight's own gradient as amp last left it: with this scale, or zeroed in place.
        self.grad_mark: Mark | None = None
        self.grad_scale: Scale = 1.0
        self.zeroed = False
        # This marks the master's gradient while it only waits for a sharer's step, or for a closure's next call.
        self.kept: Mark | None = None
        # This marks a plain gradient of the weight, which the master lacked when the script asked for the masters.
        self.unseen: Mark | None = None
        by_weight[id(param)] = self

    def has_grad_as_pass_left_it(self) -> bool:
        """Whether the weight's own gradient is that of the last pass, and so carries `grad_scale`."""
        grad = self.param.grad
        return grad is not None and not self.zeroed and is_as_marked(grad, self.grad_mark)

    def is_outdated(self) -> bool:
        """Whether the weight's own gradient has changed since the master got it. One that a script gave it is not."""
        grad, marked = self.param.grad, self.grad_mark
        is_from_weight = self.has_new_grad or is_marked(self.value.grad, self.kept)
        return is_from_weight and grad is not None and marked is not None and not is_as_marked(grad, marked)

    def rounded(self) -> Tensor:
        return self.value.detach().to(self.layout.weight_dtype, copy=True)

    def follow(self) -> None:
        """Give the master the weight's shape, device and strides, which an assignment to `.data` may have changed."""
        weight, layout = self.param.data, self.layout
        self.place = weight.data_ptr(), weight.shape, weight.stride()
        like = torch.empty_like(weight) if weight.stride() != layout.strides else weight
        before = layout.shape, layout.strides, layout.device, layout.weight_dtype
        if (weight.shape, like.stride(), weight.device, weight.dtype) == before:
            return
        kept = self.value.data if weight.shape == layout.shape else weight
        if (weight.shape, like.stride(), weight.device) != before[:3]:
            grad, self.value.grad = self.value.grad, None
            self.value.data = torch.empty_like(weight, dtype=torch.float32).copy_(kept)
            if grad is not None and kept is not weight:
                self.value.grad = grad.to(weight.device) if grad.is_sparse else self.value.data.clone().copy_(grad)
        self.layout = Layout(self.value, weight.dtype)
        if self.snapshot is not None:
            self.snapshot = torch.empty_like(weight).copy_(weight if kept is weight else self.snapshot)
        if self.sums is not None:
            self.sums = column_sums(self.rounded())

    def written(self) -> Tensor:
        """Where the script has written the weight."""
        self.follow()
        weight = self.param.data
        mask = differs(weight, self.rounded())
        if self.snapshot is not None:
            return mask & differs(weight, self.snapshot)
        assert self.sums is not None
        # A sum that is not finite hides changes, so it counts as changed. Its NaN must not undo a repaired master.
        return mask & (weight == weight) & (column_sums(weight) - self.sums != 0).any()

    def conflict(self) -> Tensor:
        """Whether a write to the weight displaces one to the master. With only sums, any two writes count."""
        written = self.written()
        if self.snapshot is not None:
            return (written & differs(self.rounded(), self.snapshot)).any()
        assert self.sums is not None
        return written.any() & has_moved(self.rounded(), self.sums)

    def is_missed(self) -> Tensor:
        """Whether the master of a large weight has a write that the weight lacks."""
        assert self.sums is not None
        rounded = self.rounded()
        return has_moved(rounded, self.sums) & has_moved(rounded, column_sums(self.param.data))

    def best(self) -> Tensor:
        """A new fp32 tensor with what the script last put in either copy. Neither copy changes."""
        return torch.where(self.written(), self.param.data.float(), self.value.data)

    def take(self) -> None:
        """Take over what was written to the weight."""
        best = self.best()
        self.value.data.copy_(best)
        self.record(self.param.data)

    def give(self) -> None:
        """Pass on what was written to the master. What was written to the weight stays there, and is not yet taken."""
        written, rounded = self.written(), self.rounded()
        self.param.data.copy_(torch.where(written, self.param.data, rounded))
        self.record(rounded)

    def record(self, weight: Tensor) -> None:
        if self.snapshot is not None:
            self.snapshot.copy_(weight)
        if self.sums is not None:
            self.sums = column_sums(weight)

    def keep_snapshot(self) -> None:
        if self.snapshot is None:
            self.snapshot = torch.where(self.written(), self.rounded(), self.param.data)

    def load(self, source: Tensor) -> None:
        """The weight has just been loaded from `source`."""
        if source.shape != self.param.shape:
            return
        with bookkeeping():
            self.follow()
            weight, value = self.param.data, self.value.data
            value.copy_(source if self.exact else torch.where(differs(weight, self.rounded()), weight.float(), value))
            self.record(weight)


def find(param: Tensor) -> Master | None:
    return by_weight.get(id(param))


def obtain(param: Tensor, exact: bool, value: Tensor | None = None) -> Master:
    """The weight's master, which all of its optimizers share. A new one starts from `value`, or from the weight."""
    master = find(param)
    if master is None:
        master = Master(param, (param.data.float() if value is None else value).requires_grad_(), exact)
        # Optimizers and scripts look for their own marks on what the groups list, such as `no_decay`.
        master.value.__dict__ = vars(param)
    return master


def full_precision(tensor: Tensor) -> Tensor:
    """A new fp32 tensor with the best value known for a 16-bit weight or buffer."""
    master = find(tensor)
    if master is None:
        return tensor.data.float()
    with bookkeeping():
        return master.best() if master.exact else master.best().to(tensor.dtype).float()
