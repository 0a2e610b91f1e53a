"""What a level consists of on the built-in engine."""

from __future__ import annotations

# Python loads this module only on first use, and the table of patches needs it loaded in order to patch it.
import concurrent.futures.thread  # noqa: F401
import contextlib
import dataclasses
import functools
import os
import sys
import sysconfig
import threading
import weakref
from pathlib import Path
from traceback import walk_stack
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from ...core.base.compat import NARROW, autocast_enabled, has_gpu
from ...core.base.containers import float_dtypes
from ...core.base.imitation import imitate, lookup, replace
from ...core.base.messages import warn_once
from ...core.base.state import Level, Region, Rescue, current, installation, thread
from ...core.casts import guards, regions, registry, wrappers
from ...core.casts.policies import Call, policy_of
from ...core.torch_patches.applying import When, apply, in_force
from ...patching import Args, Function, Kwargs, Patches
from ...rules import Policy, Rule
from . import kernels, registries

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
# These are the calls of amp.register_*_function, by the owner's id and the name. They outlast a second initialize.
registered: dict[tuple[int, str], tuple[object, Policy]] = {}


def level_for(dtype: torch.dtype | None, *, is_o1: bool, on_cpu: bool) -> Level:
    devices = ("cuda", "cpu") if on_cpu else ("cuda",)
    return Level() if dtype is None else Level(dtype, is_o1, on_cpu, devices if is_o1 else ())


def install_rules(patches: Patches) -> None:
    edits = registry.Edits.between(registries.BASELINE, registry.read(registries.MODULES))
    rules = edits.rules_in_force(added=in_force("rules"))
    kernels.install(rules, patches)
    _install_rescue(rules, patches)
    # A level also ends before each new one, so the threads are looked at only when the change is complete.
    if installation.patches.claim(_tell_of_threads_behind):
        installation.patches.append(installation.on_initialize, _tell_of_threads_behind)
        installation.patches.on_undo(_tell_of_threads_behind)
    for rule in (rule for rule in rules if rule.to_host):
        replace(patches, Tensor, rule.name, _widening_on_host(lookup(Tensor, rule.name)))
    guards.install(rule for rule in rules if rule.in_python or rule.sparse)
    for entry in edits.inserted:
        if callable(lookup(*entry.place())):
            wrappers.register(*entry.place(), registry.LISTS[entry.list])


def _install_rescue(rules: list[Rule], patches: Patches) -> None:
    """Autocast's kernels are out of reach while it is off, so the rules that still apply then get a second set."""
    _open_rescue_key()
    library, in_force = torch.library.Library("aten", "IMPL"), {rule.name for rule in rules if not rule.in_python}
    patches.on_undo(library._destroy)
    for rule, name, op in kernels._operators():
        if rule.name in in_force:
            library.impl(name, _rescue_kernel(rule, op), regions.RESCUE_KEY)


@functools.lru_cache(maxsize=None)
def _open_rescue_key() -> torch.library.Library:
    """Let every other op pass the key. That is never undone, since a thread may have the key on when O1 ends."""
    library: Any = torch.library.Library("_", "IMPL")
    library.m.fallback_fallthrough(regions.RESCUE_KEY)
    return library


def _rescue_kernel(rule: Rule, op: torch._ops.OpOverload) -> Function:
    written = [arg for arg in op._schema.arguments if arg.alias_info is not None and arg.alias_info.is_write]
    outs, in_place = [arg.name for arg in written if arg.kwarg_only], any(not arg.kwarg_only for arg in written)
    policy, key = policy_of(rule), torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, regions.RESCUE_KEY))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(key):
            widens = thread.rescue is Rescue.WIDENING and thread.region is Region.NORMAL
            dtypes = float_dtypes((*args, *kwargs.values()))
            mixed = len(dtypes) > 1 and not dtypes.isdisjoint(NARROW)
            if not (widens or (mixed and thread.rescue is Rescue.MIXED)):
                return op(*args, **kwargs)
            # A rule applies as at O1, but with fp32 for its dtype. A product that is 16-bit throughout stays so.
            dtype = torch.float32 if mixed or rule.policy is Policy.FLOAT else None
            return policy.apply(Call(op, args, kwargs, dtype, in_place, outs))

    return kernel


def enter_autocast(original: Function) -> Function:
    """apex knows nothing of autocast, so its O1 goes on in a block that switches that off. Here it only widens."""

    def enter(block: torch.autocast) -> object:
        if block.device not in current.level.autocast:
            return original(block)
        was_enabled = autocast_enabled(block.device)
        regions.Stretch(functools.partial(_switch_autocast, block.device, block._enabled), block).__enter__()
        result = original(block)
        block.prev = was_enabled
        return result

    return _untraced(enter, original)


def exit_autocast(original: Function) -> Function:
    def leave(block: torch.autocast, *args: Any, **kwargs: Any) -> object:
        result = original(block, *args, **kwargs)
        for stretch in [each for each in thread.held if each.owner is block][-1:]:
            stretch.__exit__()
        return result

    return _untraced(leave, original)


def _untraced(method: Function, original: Function) -> Function:
    """torch.compile runs autocast's methods and never traces them. After a graph break, it would trace these."""
    return imitate(torch._disable_dynamo(method), original)


@contextlib.contextmanager
def _switch_autocast(device: str, enabled: bool) -> Iterator[None]:
    if thread.region is not Region.NORMAL or autocast_enabled(device) == enabled:
        yield
        return
    others = [each for each in regions.autocast_stopped() if each != device]
    with regions.inside(Region.NORMAL, others if enabled else [*others, device]):
        with regions.rescuing(thread.rescue if enabled else Rescue.WIDENING):
            yield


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


def run_task(call: Function, task: object, args: Args, kwargs: Kwargs) -> object:
    """A pool's thread may outlive ampshim's patches, so each task leaves autocast as it was before O1."""
    regions.follow_level()
    try:
        return call(*args, **kwargs)
    finally:
        regions.follow_level(Level())


def _tell_of_threads_behind(*_: object) -> None:
    """Only a thread itself can switch its autocast. Those that run nothing but libraries' code are mostly helpers."""
    level, frames = current.level, sys._current_frames()
    # This function's own frame would hold itself, and with it its callers' models.
    del frames[threading.get_ident()]
    libraries = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), _PACKAGE, "<frozen")
    for ident, followed in list(regions.casting_threads.items()):
        is_behind = followed.dtype is not level.dtype or not set(followed.autocast) <= set(level.autocast)
        if is_behind and ident in frames:
            if any(not frame.f_code.co_filename.startswith(libraries) for frame, line in walk_stack(frames[ident])):
                warn_once(
                    "O1 has ended or changed, but a thread that is still running keeps its casts until it calls an "
                    "initialized model. Stop such threads before amp.initialize or ampshim.uninstall()."
                )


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
