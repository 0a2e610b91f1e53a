"""Letting loads and `model.zero_grad()` reach the masters."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Module

from ...patching import Args, Function, Kwargs
from ..base.compat import NARROW
from ..base.protocols import Optimizer
from ..copies.masters import find
from ..copies.records import bookkeeping
from ..training import accumulation, attaching


def load_from_state_dict(call: Function, module: Module, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    given = {**dict(zip(("state_dict", "prefix"), args)), **kwargs}
    for name, param in module._parameters.items():
        master, source = None if param is None else find(param), given["state_dict"].get(given["prefix"] + name)
        if master is not None and isinstance(source, Tensor) and master.param.dtype in NARROW:
            master.load(source)


def load_optimizer_state(call: Function, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> object:
    attaching.adopt_if_mastered(optimizer)
    return call(*args, **kwargs)


def optimizer_setstate(call: Function, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    attaching.adopt_copy(optimizer)


def module_getstate(call: Function, module: Module, args: Args, kwargs: Kwargs) -> object:
    with bookkeeping():
        for master in [find(param) for param in module._parameters.values() if param is not None]:
            if master is not None:
                master.give()
    return call(*args, **kwargs)


def zero_grad(call: Function, module: Module, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    accumulation.follow_zeroed([master for master in map(find, module.parameters()) if master is not None])
