"""Putting training state back, in place, after steps that were run only to be measured."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor

from ...core.copies import masters, mirror
from ...core.training import auditing, cycle, scalers, stash, weights

_STATEFUL = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    stash.Stash,
    masters.Master,
    mirror.Mirror,
    auditing.Auditor,
    cycle.Cycle,
    weights.Weights,
    scalers.DeviceScaler,
)


def _is_stateful(value: object) -> bool:
    # This uses type(), because isinstance wakes lazy proxies. apex's classes are matched by name, because apex
    # must not be imported here.
    return issubclass(type(value), _STATEFUL) or type(value).__name__ in ("LossScaler", "AmpOptimizerState")


def all_training_state() -> list[object]:
    """A step function does not say what it trains, so this is every model, optimizer, scheduler and scaler."""
    return [value for value in gc.get_objects() if _is_stateful(value)]


@contextlib.contextmanager
def preserved(roots: Iterable[object]) -> Iterator[None]:
    """On exit, the roots and all that they hold are as they were, and so is the random state."""
    restorers: list[Callable[[], object]] = []
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            pending.extend(_record(value, restorers))
    python_state, numpy = random.getstate(), sys.modules.get("numpy")
    numpy_state = numpy and numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        for restore in restorers:
            restore()
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _record(value: Any, restorers: list[Callable[[], object]]) -> list[object]:
    """Note how to restore one object. Returns the objects that it holds."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return _record_tensor(value, restorers)
    if issubclass(kind, dict):
        items = list(value.items())
        restorers.append(lambda: _refill(value, items))
        return [item for pair in items for item in pair]
    if kind in (list, set):
        members = list(value)
        restorers.append(lambda: (value.clear(), (value.extend if kind is list else value.update)(members)))
        return members
    if kind is torch.Generator:
        state = value.get_state()
        restorers.append(lambda: value.set_state(state))
    return list(value) if kind is tuple else [vars(value)] if _is_stateful(value) else []


def _refill(mapping: dict[object, object], items: list[tuple[object, object]]) -> None:
    # A dict that has not changed is left alone, because some dicts refuse writes.
    if [(id(key), id(item)) for key, item in mapping.items()] != [(id(key), id(item)) for key, item in items]:
        mapping.clear()
        for key, item in items:
            mapping[key] = item


def _record_tensor(tensor: Tensor, restorers: list[Callable[[], object]]) -> list[object]:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter)
    if not ordinary or tensor.is_meta or tensor.is_inference() or not tensor.is_leaf:
        return []
    # The copy waits on the host, so that it takes no GPU memory from the steps.
    data, grad = tensor.data, tensor.grad
    saved = data.to("cpu", copy=True)

    def restore() -> None:
        if data.layout is not torch.strided:
            tensor.data = saved.to(data.device)
        else:
            if not torch.equal(data.cpu(), saved) and 0 not in data.stride():
                data.copy_(saved)
            if not tensor.data.is_set_to(data):
                tensor.data = data
        tensor.grad = grad

    restorers.append(restore)
    return [] if grad is None else [grad]
