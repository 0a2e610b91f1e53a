"""apex's compiled optimizers take the supplied arithmetic for bf16 weights, which they pass over or refuse."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

import torch

from ...builtin.optimizers import FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD, base
from ...core.base.imitation import imitate
from ...core.base.protocols import Optimizer
from ...core.base.state import installation
from ...core.training.attaching import cycle_of
from ...patching import Args, Function, Kwargs, Patches
from .borrowing import real, twin


def lend_steps(patches: Patches) -> None:
    for ours in (FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD):
        theirs = real("apex.optimizers." + ours.__module__.rpartition(".")[2], ours.__name__)
        # ROCm's FusedLAMB names bf16, and refuses it all the same.
        if theirs and (ours is FusedLAMB or "bfloat16" not in inspect.unwrap(theirs.step).__code__.co_names):
            # FusedSGD also writes the model's weights from the masters. Only ROCm's kernel can do that in bf16.
            writes_model = ours is FusedSGD and installation.vendor != "ROCm"
            _lend(patches, theirs, ours, writes_model)


def _lend(patches: Patches, theirs: type[Optimizer], ours: type[base.ForeachOptimizer], writes_model: bool) -> None:
    def meets_bfloat16(optimizer: Optimizer) -> bool:
        weights = [param for group in optimizer.param_groups for param in group["params"]]
        cycle = cycle_of(optimizer) if writes_model else None
        weights += [] if cycle is None else cycle.weights.in_model()
        return any(weight.dtype is torch.bfloat16 for weight in weights)

    def step(call: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if meets_bfloat16(optimizer):
            return base.ForeachOptimizer.step(twin(optimizer, ours), *args, **kwargs)
        return call(optimizer, *args, **kwargs)

    def load_state_dict(call: Function, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        # The supplied state is fp32, and torch's own load would round it to the weights' dtype.
        if meets_bfloat16(optimizer):
            return ours.load_state_dict(twin(optimizer, ours), *args, **kwargs)
        return call(*args, **kwargs)

    # Schedulers, subclasses and torch's step hooks each keep the function itself, perhaps from before install.
    function: FunctionType = inspect.unwrap(theirs.step)
    if function.__closure__ is None:
        patches.wrap_body(function, step)
    else:
        # Another library has put its own function in the place of apex's.
        outer = theirs.step
        patches.set(theirs, "step", imitate(lambda *args, **kwargs: step(outer, *args, **kwargs), outer))
    patches.wrap(theirs, "load_state_dict", load_state_dict)
