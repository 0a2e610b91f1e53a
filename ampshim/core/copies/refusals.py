"""Models and optimizers that cannot train through masters, because they update weights that amp cannot swap."""

from __future__ import annotations

import contextlib
from typing import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..base.protocols import Optimizer
from .masters import Master
from .records import any_true, bookkeeping, column_sums, has_moved

_CURE = "Use opt_level='O1', which has no master weights."


def check(models: Iterable[torch.nn.Module], optimizers: Iterable[Optimizer]) -> None:
    """Call this before anything changes."""
    for model in models:
        check_weights(model.parameters())
    for optimizer in optimizers:
        lists = [group["params"] for group in optimizer.param_groups]
        check_weights(param for params in lists for param in params)
        listed = {id(param) for params in lists for param in params}
        for inner in (each for each in _attributes(optimizer) if isinstance(each, torch.optim.Optimizer)):
            apart = [each["params"] for each in inner.param_groups if id(each["params"]) not in map(id, lists)]
            if any(id(param) in listed for params in apart for param in params):
                raise RuntimeError(
                    f"{type(optimizer).__name__} steps an optimizer inside it that has its own lists of the weights, "
                    f"in which amp cannot put master weights. {_CURE}"
                )


def check_weights(params: Iterable[Tensor]) -> None:
    for param in params:
        if type(param).__name__ == "DTensor" or hasattr(param, "_fsdp_flattened"):
            raise RuntimeError(f"The model is sharded, as by FSDP, and master weights cannot follow shards. {_CURE}")


def _attributes(optimizer: Optimizer) -> Iterator[object]:
    for value in vars(optimizer).values():
        yield from value if type(value) in (list, tuple) else value.values() if type(value) is dict else [value]


@contextlib.contextmanager
def unless_masters_are_stepped(optimizer: Optimizer, masters: Sequence[Master]) -> Iterator[None]:
    """Goes around a step, and refuses an optimizer that updates the model's weights and leaves their masters alone."""
    learning = {id(param) for group in optimizer.param_groups if group.get("lr", 1) != 0 for param in group["params"]}
    masters = [master for master in masters if id(master.value) in learning and master.value.grad is not None]

    pairs = [(master.param, master.value) for master in masters]
    with bookkeeping():
        before = [[column_sums(tensor.data) for tensor in pair] for pair in pairs]
    yield
    with bookkeeping():
        moved = [[has_moved(tensor.data, sums) for tensor, sums in zip(*each)] for each in zip(pairs, before)]
    if not any_true([weight for weight, _ in moved]) or any_true([weight & value for weight, value in moved]):
        return
    # A step that only clips the weights, on gradients of zero, moves no master either.
    grads = [master.value.grad for master, (weight, _) in zip(masters, moved) if weight]
    if any_true([(grad._values() if grad.is_sparse else grad) != 0 for grad in grads if grad is not None]):
        raise RuntimeError(
            f"{type(optimizer).__name__}.step() has updated the model's 16-bit weights, whose gradients carry the loss "
            f"scale, and not the master weights in its param_groups. {_CURE}"
        )
