"""Wrappers that apply the table's rules to torch's Python-level functions and methods.

They go below torch's own Python functions (`_VF.stft`, `torch.layer_norm`), which covers every alias of those
and leaves them picklable.
"""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any, Callable, Container, Iterable, Iterator

import torch
import torch.nn.functional as F

from ...patching import Patches
from ...rules import Policy, Rule
from ..base.compat import HAS_FUNCTION_MODE, HAS_PATCHABLE_VF, TORCH
from ..base.containers import has_sparse
from ..base.imitation import lookup, replace
from ..base.state import Region, run, thread
from . import policies, rnn, screens
from .regions import uncast


def resolve(root: Any, dotted: str) -> tuple[Any, str]:
    """The owner and the last part of a dotted name. The owner is None if this torch has no such module."""
    *path, name = dotted.split(".")
    owner = functools.reduce(lambda module, part: getattr(module, part, None), path, root)
    return owner if not path or isinstance(owner, ModuleType) else None, name


def install(rules: Iterable[Rule], *, wrapped_by_apex: Container[tuple[int, str]] = ()) -> None:
    """Guard the given rules' ops until the level changes."""
    patches, swaps = run.patches, []
    for rule in rules:
        if rule.name.startswith("torchvision."):
            patches.when_imported("torchvision", functools.partial(_guard_torchvision, patches, rule))
            continue
        for owner, name in _places(rule):
            # Where apex casts already, a guard only has work on a torch whose fp32() has no mode to rely on.
            only_in_fp32 = (id(owner), name) in wrapped_by_apex
            if (only_in_fp32 and HAS_FUNCTION_MODE) or not patches.claim((id(owner), name)):
                continue
            original = lookup(owner, name)
            wrapper = _guard(rule, original, is_in_place(name), only_in_fp32, run.ambient, bool(run.autocast))
            replace(patches, owner, name, wrapper)
            if isinstance(owner, ModuleType):
                swaps.append((original, wrapper))
    patches.rebind(swaps)


def is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def needs_guard(rule: Rule) -> bool:
    """Whether the rule has work at the current level, beyond what apex's own wrappers do."""
    if rule.policy is Policy.NATIVE:
        return False
    return rule.strict or rule.cpu_lacks or (run.ambient and rule.added and not rule.from_autocast)


def _places(rule: Rule) -> Iterator[tuple[Any, str]]:
    owner, leaf = resolve(torch, rule.name)
    if rule.policy is Policy.WINDOW and not _window_fails(lookup(owner, leaf)):
        return
    places = [(owner, leaf), (F, rule.name)]
    owners = [torch, torch.Tensor, F] + ([torch._VF] if HAS_PATCHABLE_VF else [])
    for kernel in rule.kernels:
        for name in (kernel, kernel + "_"):
            places += [(each, name) for each in owners]
            # Where F holds the builtin itself, pickle looks it up in _nn, so _nn must keep it.
            if not hasattr(F, name) or _is_python(getattr(F, name)):
                places.append((torch._C._nn, name))
    if rule.policy is Policy.RNN:
        places += [(each, key) for each, key, kernel in rnn.entry_points() if kernel == rule.name]

    found = [(each, name) for each, name in places if each is not None and callable(lookup(each, name))]
    builtins = [(each, name) for each, name in found if not _is_python(lookup(each, name))]
    # One of torch's Python functions is wrapped only if nothing below it can be.
    below = any(each is not torch.Tensor for each, _ in builtins)
    # On torch 1, Python functions such as stft do part of the work, in 16 bits, before they reach the builtin.
    yield from builtins if below and (TORCH >= (2, 0) or rule.policy is not Policy.ALWAYS_FLOAT) else found


def _is_python(function: Any) -> bool:
    if function is None:
        return False
    innermost = inspect.unwrap(function)
    return inspect.isfunction(innermost) and innermost.__module__.partition(".")[0] == "torch"


def _window_fails(function: Any) -> bool:
    if function is None:
        return False
    if _is_python(function):  # torch.signal takes float32 and float64 alone
        return True
    try:
        function(2, dtype=torch.float16)
    except RuntimeError:
        return True
    return False


def _guard_torchvision(patches: Patches, rule: Rule, torchvision: ModuleType) -> None:
    owner, name = resolve(torchvision, rule.name.partition(".")[2])
    original = lookup(owner, name)
    if original is not None:
        wrapper = _guard(rule, original, False, False, run.ambient, False)
        replace(patches, owner, name, wrapper)
        patches.rebind([(original, wrapper)])


# Cached, so that a function that a model took at one initialize still pickles after the next.
@functools.lru_cache(maxsize=4096)
def _guard(
    rule: Rule, function: Callable[..., Any], in_place: bool, only_in_fp32: bool, ambient: bool, autocast: bool
) -> Any:
    # apex's own rules keep apex's reach at O1: torch.softmax is not F.softmax, and must stay as it was.
    in_full = rule.added or rule.in_python
    may_apply = screens.screen_for(rule, in_full=ambient and in_full, under_autocast=autocast)
    may_apply = may_apply if HAS_FUNCTION_MODE else screens.always
    sparse, composite = rule.sparse, rule.in_python and rule.policy is Policy.ALWAYS_FLOAT

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not may_apply(args, kwargs):
            return function(*args, **kwargs)
        region = thread.region
        if region is not Region.FP32:
            if only_in_fp32 or run.dtype is None or (run.ambient and region is Region.UNCAST):
                return function(*args, **kwargs)
        half = run.dtype if run.ambient and in_full and region is Region.NORMAL else None
        # O1 would narrow the matmuls inside these again.
        if run.ambient and (composite or (sparse and has_sparse(args))):
            with uncast():
                return policies.apply(rule, function, args, kwargs, half=half, in_place=in_place)
        return policies.apply(rule, function, args, kwargs, half=half, in_place=in_place)

    def guarded_layer(*args: Any, **kwargs: Any) -> Any:
        """The same, with the screen written out for (input, weight, bias, ...), which every layer of a model calls."""
        if len(args) > 2 and not kwargs:
            dtype, bias = getattr(args[0], "dtype", None), args[2]
            if dtype is getattr(args[1], "dtype", 0) and (bias is None or dtype is getattr(bias, "dtype", 0)):
                return function(*args)
        return guarded(*args, **kwargs)

    return (
        guarded_layer if HAS_FUNCTION_MODE and rule.name.startswith(("linear", "conv")) and not rule.added else guarded
    )
