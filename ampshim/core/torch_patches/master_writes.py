"""Letting `.data`, loads and `model.zero_grad()` reach the masters."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Module

from ...patching import Args, Function, Kwargs
from ..base.compat import NARROW, raw_data, set_raw_data
from ..training.masters import find


def _get_data(param: Tensor) -> Tensor:
    alias, master = raw_data(param), find(param)
    if master is not None:
        master.expose(alias)
    return alias


def _set_data(param: Tensor, value: Tensor) -> None:
    master = find(param)
    if master is not None:
        master.expose(value)
    set_raw_data(param, value)


data = property(_get_data, _set_data)


def load_from_state_dict(call: Function, module: Module, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    given = {**dict(zip(("state_dict", "prefix"), args)), **kwargs}
    for name, param in module._parameters.items():
        master, source = None if param is None else find(param), given["state_dict"].get(given["prefix"] + name)
        if master is not None and isinstance(source, Tensor) and master.param.dtype in NARROW:
            master.load(source)


def zero_grad(call: Function, module: Module, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    for master in map(find, module.parameters()):
        if master is not None and master.value.grad is not None:
            master.value.grad = None if master.param.grad is None else master.value.grad.zero_()
