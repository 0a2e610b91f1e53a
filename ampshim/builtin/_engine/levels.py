"""Switching the built-in engine's casts on and off."""

from __future__ import annotations

import weakref
from typing import Any, Iterable

import torch

from ...core.base.compat import has_gpu
from ...core.base.imitation import imitate
from ...core.base.state import installation, run
from ...core.casts import guards, registry, weight_cache, wrappers
from ...core.casts.regions import follow_level
from ...rules import Policy, Rule
from . import backward, kernels, registries

# (owner, name) -> policy, for amp.register_*_function. They outlast a second initialize.
registered: dict[tuple[int, str], tuple[Any, Policy]] = {}


def start(dtype: torch.dtype | None, *, everywhere: bool, on_cpu: bool) -> None:
    """Put a level in force. `everywhere` is O1's way: casts on every call, whichever model makes it."""
    stop()
    if dtype is None:
        return
    run.dtype, run.ambient, run.casts_cpu = dtype, everywhere, on_cpu
    listed = registry.read(registries.MODULES) if everywhere else registries.BASELINE
    edits = registry.Edits.between(registries.BASELINE, listed)
    rules = edits.rules_in_force(added="rules" not in installation.skipped)
    if everywhere:
        run.autocast = ("cuda", "cpu") if on_cpu else ("cuda",)
        kernels.install(rules)
        backward.spare_backward(run.patches)
        if any(rule.to_host for rule in rules):
            backward.widen_on_transfer(run.patches)
    guards.install(_guarded(rules))
    for entry in edits.inserted:
        owner, name = entry.place()
        if callable(getattr(owner, name, None)):
            wrappers.register(owner, name, registry.LISTS[entry.list])
    for (_, name), (owner, policy) in registered.items():
        wrappers.register(owner, name, policy)
    run.epoch += 1
    follow_level()


def follow_to_gpu(models: Iterable[torch.nn.Module]) -> None:
    """Stop casting on the CPU once these models have left it, so that the host's arithmetic is fp32, as in apex."""
    waiting = weakref.WeakSet(module for model in models for module in model.modules() if _is_on_cpu(module))
    if not (run.casts_cpu and waiting and has_gpu()):
        return
    original = torch.nn.Module._apply

    def apply(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        if waiting and module in waiting and not _is_on_cpu(module):
            waiting.remove(module)
            if not waiting:
                run.casts_cpu, run.autocast = False, tuple(device for device in run.autocast if device != "cpu")
                run.epoch += 1
                follow_level()
        return result

    run.patches.set(torch.nn.Module, "_apply", imitate(apply, original))


def _is_on_cpu(module: torch.nn.Module) -> bool:
    return any(param.device.type == "cpu" for param in module.parameters(recurse=False))


def stop() -> None:
    run.stop()
    weight_cache.clear()
    follow_level()


def _guarded(rules: Iterable[Rule]) -> list[Rule]:
    if run.ambient:
        return [rule for rule in rules if rule.in_python or rule.sparse]
    return [rule for rule in rules if guards.needs_guard(rule) and "rules" not in installation.skipped]
