"""What a level consists of on the built-in engine."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.nn import Module

from ...core.base.compat import NARROW, has_gpu
from ...core.base.imitation import lookup, replace
from ...core.base.state import Level, Region, current, thread
from ...core.casts import guards, regions, registry, wrappers
from ...core.torch_patches.applying import When, apply, in_force
from ...patching import Args, Function, Kwargs, Patches
from ...rules import Policy
from . import registries, threads
from .o1 import kernels, rescue

# These are the calls of amp.register_*_function, by the owner's id and the name. They outlast a second initialize.
registered: dict[tuple[int, str], tuple[object, Policy]] = {}


def level_for(dtype: torch.dtype | None, *, is_o1: bool, on_cpu: bool) -> Level:
    devices = ("cuda", "cpu") if on_cpu else ("cuda",)
    return Level() if dtype is None else Level(dtype, is_o1, on_cpu, devices if is_o1 else ())


def install_rules(patches: Patches) -> None:
    edits = registry.Edits.between(registries.BASELINE, registry.read(registries.MODULES))
    rules = edits.rules_in_force(added=in_force("rules"))
    kernels.install(rules, patches)
    rescue.install(rules, patches)
    threads.watch()
    for rule in (rule for rule in rules if rule.to_host):
        replace(patches, Tensor, rule.name, _widening_on_host(lookup(Tensor, rule.name)))
    guards.install(rule for rule in rules if rule.in_python or rule.sparse)
    for entry in edits.inserted:
        if callable(lookup(*entry.place())):
            wrappers.register(*entry.place(), registry.LISTS[entry.list])


def install_registered(patches: Patches) -> None:
    for (_, name), (owner, policy) in registered.items():
        wrappers.register(owner, name, policy)


def _widening_on_host(original: Function) -> Function:
    """`.cpu()` gives fp32 for a CUDA tensor, as in apex. So it does for bf16 anywhere, which NumPy cannot take."""

    def move(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = original(tensor, *args, **kwargs)
        if current.level.is_o1 and thread.region is Region.NORMAL and tensor.dtype in NARROW:
            if tensor.is_cuda or tensor.dtype is torch.bfloat16:
                return result.float()
        return result

    return move


def follow_to_gpu(models: Iterable[Module]) -> None:
    """Stop casting on the CPU once these models have left it, so that the host's arithmetic is fp32, as in apex."""
    waiting = weakref.WeakSet(module for model in models for module in model.modules() if _is_on_cpu(module))
    if current.level.casts_cpu and waiting and has_gpu():
        apply(When.CPU_MODEL, current.level.patches, waiting)


def on_move(waiting: weakref.WeakSet[Module], call: Function, module: Module, args: Args, kwargs: Kwargs) -> object:
    result = call(*args, **kwargs)
    if waiting and module in waiting and not _is_on_cpu(module):
        waiting.remove(module)
        if not waiting:
            autocast = tuple(device for device in current.level.autocast if device != "cpu")
            current.level = dataclasses.replace(current.level, casts_cpu=False, autocast=autocast)
            regions.follow_level()
    return result


def _is_on_cpu(module: Module) -> bool:
    return any(param.device.type == "cpu" for param in module.parameters(recurse=False))
