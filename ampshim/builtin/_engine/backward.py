"""Making torch's autocast behave as apex's O1 does: in every thread, and not in autograd's own formulas."""

from __future__ import annotations

import concurrent.futures.thread
import threading
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.base.compat import NARROW, TORCH, autocast_off, set_autocast_dtype, set_autocast_enabled
from ...core.base.imitation import imitate, replace
from ...core.base.state import Region, run, thread
from ...core.casts.regions import follow_level, read_autocast, restore_autocast
from ...core.forward import CastForward
from ...patching import Patches


def reach_threads(patches: Patches) -> None:
    """Autocast is per thread. New threads, and tasks of older pools, start by following the level."""
    for owner, name in ((threading.Thread, "_bootstrap_inner"), (concurrent.futures.thread._WorkItem, "run")):
        patches.wrap(owner, name, _following)


def _following(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if thread.epoch != run.epoch:
        follow_level()
    return call(*args, **kwargs)


def spare_backward(patches: Patches) -> None:
    """A backward pass inherits autocast, which would cast the gradients of an fp32 region.

    So it is switched off there, and on again for Python code inside, which may run the model.
    """
    engine = torch.autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with autocast_off(run.autocast):
            return engine(*args, **kwargs)

    patches.set(torch.autograd, "_engine_run_backward", imitate(run_backward, engine))
    node = torch.autograd.function.BackwardCFunction
    for name in ("apply", "apply_boxed"):
        if hasattr(node, name):
            patches.set(node, name, imitate(_with_casts(getattr(node, name)), getattr(node, name)))

    register, module_hooks = Tensor.register_hook, torch.nn.Module._get_backward_hooks

    def register_hook(tensor: Tensor, hook: Callable[..., Any]) -> Any:
        wrapped: Any = _with_casts(hook)
        wrapped.__dict__.update(getattr(hook, "__dict__", {}))
        return register(tensor, wrapped)

    def get_backward_hooks(module: torch.nn.Module) -> Any:
        return tuple([_with_casts(hook) for hook in hooks] for hooks in module_hooks(module))

    patches.set(Tensor, "register_hook", imitate(register_hook, register))
    patches.set(torch.nn.Module, "_get_backward_hooks", imitate(get_backward_hooks, module_hooks))


def _with_casts(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not run.autocast:
            return function(*args, **kwargs)
        # On a GPU this is a thread of autograd's. It inherits autocast's switch from the caller, and from torch 2.5
        # on its dtype. Its weight cache is on, and would serve the first step's weights for ever.
        before = read_autocast(run.autocast)
        torch.set_autocast_cache_enabled(False)
        for device in run.autocast:
            if TORCH < (2, 5) and run.dtype is not None:
                set_autocast_dtype(device, run.dtype)
            if thread.region is Region.NORMAL:
                set_autocast_enabled(device, True)
        try:
            return function(*args, **kwargs)
        finally:
            restore_autocast(before)

    return call


def widen_on_transfer(patches: Patches) -> None:
    """`.cpu()` gives fp32 for a CUDA tensor, as in apex. So it does for bf16 anywhere, which NumPy cannot take."""
    original = Tensor.cpu

    def cpu(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = original(tensor, *args, **kwargs)
        if run.ambient and thread.region is Region.NORMAL and tensor.dtype in NARROW:
            if tensor.is_cuda or tensor.dtype is torch.bfloat16:
                return result.float()
        return result

    replace(patches, Tensor, "cpu", cpu)


def keep_pickles_plain(patches: Patches) -> None:
    """At O1, a model's CastForward only brings older threads up to date. A saved model has no use for it."""
    original = torch.nn.Module.__getstate__

    def getstate(module: torch.nn.Module) -> dict[str, Any]:
        state: dict[str, Any] = original(module)
        forward = state.get("forward")
        if isinstance(forward, CastForward) and forward.inputs is forward.outputs is forward.inner is None:
            del state["forward"]
        return state

    patches.set(torch.nn.Module, "__getstate__", imitate(getstate, original))
