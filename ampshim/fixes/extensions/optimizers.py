"""apex's compiled optimizers take the supplied arithmetic for bf16 weights, which they pass over or refuse."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch

from ...builtin import optimizers as supplied
from ...builtin.optimizers.base import ForeachOptimizer
from ...core.optimizers import stash_of
from ...detection import find_apex
from ...patching import Patches
from .borrowing import real, twin


def apply(patches: Patches) -> None:
    for ours in (supplied.FusedAdam, supplied.FusedLAMB, supplied.FusedNovoGrad, supplied.FusedSGD):
        theirs = real("apex.optimizers." + ours.__module__.rpartition(".")[2], ours.__name__)
        # ROCm's FusedLAMB names bf16, and refuses it all the same.
        if theirs is not None and (ours is supplied.FusedLAMB or not _names_bfloat16(theirs.step)):
            # FusedSGD also writes the model's weights from the masters. Only ROCm's kernel can do that in bf16.
            writes_model = ours is supplied.FusedSGD and find_apex().vendor != "ROCm"
            _lend(patches, theirs, ours, writes_model)


def _names_bfloat16(step: Callable[..., Any]) -> bool:
    return "bfloat16" in inspect.unwrap(step).__code__.co_names


def _lend(patches: Patches, theirs: type, ours: type[ForeachOptimizer], writes_model: bool) -> None:
    def meets_bfloat16(optimizer: Any) -> bool:
        weights = [param for group in optimizer.param_groups for param in group["params"]]
        stash = stash_of(optimizer) if writes_model else None
        weights += [] if stash is None else stash.weights()
        return any(weight.dtype is torch.bfloat16 for weight in weights)

    def supplied_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return ForeachOptimizer.step(twin(optimizer, ours), *args, **kwargs)

    def step(call: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not meets_bfloat16(optimizer):
            return call(*args, **kwargs)
        # torch puts its step hooks around a class's step at the first instance, which may have come before this.
        hooked = getattr(call, "hooked", False)
        run: Any = torch.optim.Optimizer.profile_hook_step(supplied_step) if hooked else supplied_step
        return run(optimizer, *args, **kwargs)

    def load_state_dict(call: Callable[..., None], optimizer: Any, args: Any, kwargs: Any) -> None:
        # The supplied state is fp32, and torch's own load would round it to the weights' dtype.
        if meets_bfloat16(optimizer):
            return ours.load_state_dict(twin(optimizer, ours), *args, **kwargs)
        return call(*args, **kwargs)

    patches.wrap(theirs, "step", step)
    patches.wrap(theirs, "load_state_dict", load_state_dict)
