"""O1's rules as kernels on torch's Autocast dispatch keys.

Below Python, they reach aliases, pickled functions, TorchScript and torch.compile alike.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, Iterator

import torch
from torch._ops import OpOverload

from ....core.base.compat import (
    AUTOCAST_KEYS,
    RULES,
    autocast_dtype,
    autocast_enabled,
    dispatch_key,
    is_compiling,
    is_excluded,
    set_excluded,
)
from ....core.base.containers import tensors_in
from ....core.base.messages import warn_once
from ....core.base.state import Region, current, thread
from ....core.casts.policies import Call, policy_of
from ....patching import Args, Function, Kwargs, Patches
from ....rules import BACKEND_PREFIXES, Policy, Rule
from . import sharing

_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def install(rules: list[Rule], patches: Patches) -> None:
    """Make the given rules the policy of autocast, on the level's devices, until the level changes."""
    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(library._destroy)
    in_force = {rule.name for rule in rules}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"(?s).*Overriding a previously registered kernel")
        for device in current.level.autocast:
            key = AUTOCAST_KEYS[device]
            native, covered = _native_kernels(key), set()
            for rule, name, op in _operators():
                covered.add(name)
                if rule.name not in in_force:
                    library.impl(name, _kernel(None, op, device), key)
                elif rule.in_python or (rule.policy is Policy.PROMOTE and rule.cpu_lacks and device != "cpu"):
                    covered.discard(name)
                elif not (name in native and _torch_agrees(rule)):
                    library.impl(name, _kernel(rule, op, device), key)
            for name in native - covered:
                if not _keeps_torchs_kernel(name, device):
                    library.impl(name, torch.library.fallthrough_kernel, key)
        _install_above_transforms(library, in_force)
    sharing.install(rule for rule in rules if rule.policy is not Policy.FLOAT and _torch_agrees(rule))


def _install_above_transforms(library: torch.library.Library, in_force: set[str]) -> None:
    """vmap takes an op apart before autocast sees it, so the rules are also put on the key where transforms begin.

    Before torch 2.9 a kernel there has no way to hand its call on.
    """
    for rule, name, op in _operators() if hasattr(torch.library, "get_kernel") else ():
        if rule.name in in_force and not rule.in_python and name not in _native_kernels(_TRANSFORMS):
            kernel = _transform_kernel(rule, op, torch.library.get_kernel(op, _TRANSFORMS))
            library.impl(name, kernel, _TRANSFORMS, with_keyset=True)


def tell_of_vmap(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    if not is_compiling() and any(map(autocast_enabled, current.level.autocast)):
        warn_once(
            "before torch 2.9, O1's rules do not hold under vmap, so an op that needs fp32 may run in 16 bits. "
            "Call vmap inside amp.disable_casts(), or upgrade torch."
        )
    return call(*args, **kwargs)


def _transform_kernel(rule: Rule, op: OpOverload, below: Any) -> Function:
    def kernel(keys: object, *args: Any, **kwargs: Any) -> Any:
        for device in current.level.autocast:
            if autocast_enabled(device) and any(each.device.type == device for each in tensors_in([args, kwargs])):
                # This calls the op again with autocast off, which holds for the ops that a transform makes of it.
                return _kernel(rule, op, device)(*args, **kwargs)
        return below.call_boxed(keys, *args, **kwargs)

    return kernel


def _keeps_torchs_kernel(name: str, device: str) -> bool:
    """Whether torch's own autocast kernel stays, for an operator that no rule has a kernel for.

    What CUDA's autocast protects stays protected. The CPU's autocast has a policy of its own, which is neither
    CUDA's nor apex's.
    """
    rule = RULES.get(name.partition(".")[0])
    return name.startswith(BACKEND_PREFIXES) or (device == "cuda" and (rule is None or rule.policy is Policy.FLOAT))


def _torch_agrees(rule: Rule) -> bool:
    """Whether torch's own autocast kernel, if it has one, does what the rule asks, so that it can stay."""
    is_known = rule.from_autocast or not rule.added
    return is_known and (rule.policy in (Policy.HALF, Policy.FLOAT) or rule.is_cell) and not rule.autocast_differs


@functools.lru_cache(maxsize=None)
def _native_kernels(key: str) -> frozenset[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return frozenset(name.partition("::")[2] for name in names if name.startswith("aten::"))


@functools.lru_cache(maxsize=None)
def _operators() -> list[tuple[Rule, str, OpOverload]]:
    return [
        (rule, name, op) for rule in RULES.values() if rule.policy is not Policy.NATIVE for name, op in _overloads(rule)
    ]


def _overloads(rule: Rule) -> Iterator[tuple[str, OpOverload]]:
    # An fp32 rule leaves the in-place form alone, because a 16-bit target cannot keep the accuracy that fp32 gains.
    suffixes = ("",) if rule.policy is Policy.FLOAT else ("", "_")
    for base in [kernel + suffix for kernel in rule.kernels for suffix in suffixes if not kernel.startswith("__")]:
        packet = getattr(torch.ops.aten, base, None)
        for overload in packet.overloads() if packet is not None else ():
            name = base if overload == "default" else f"{base}.{overload}"
            op = getattr(packet, overload)
            # Two kinds of overload are left out: TorchScript's own, which the dispatcher does not know, and those
            # for named tensors, which cannot be passed to a Python kernel.
            if torch._C._dispatch_has_kernel(f"aten::{name}") and "name" not in overload.lower():
                yield name, op


@functools.lru_cache(maxsize=None)
def _kernel(rule: Rule | None, op: OpOverload, device: str) -> Function:
    """Without a rule, the kernel only shields the op from the rules of the ops that it calls."""
    outs, in_place = writes_of(op)
    policy, key, run = None if rule is None else policy_of(rule), dispatch_key(device), op._op
    run_plain = _binding(op) if rule is not None and rule.is_hot and not outs else run

    def kernel(*args: Any, **kwargs: Any) -> Any:
        was_off = is_excluded(key)
        try:
            set_excluded(key, True)
            if policy is None:
                return run(*args, **kwargs)
            plain = None if thread.region is Region.FP32 else policy.shortcut(args, kwargs, device, in_place)
            if plain is None:
                return policy.apply(Call(run, args, kwargs, autocast_dtype(device), in_place, outs))
            return run_plain(*plain, **kwargs)
        finally:
            set_excluded(key, was_off)

    return kernel


def _binding(op: OpOverload) -> Function:
    """The builtin through which scripts call the op. It is faster than the operator, which parses by its schema."""
    name = op._schema.name.partition("::")[2]
    native: Any = torch._C
    for owner in (native._VariableFunctions, native._nn, native._linalg, torch.Tensor):
        found = inspect.unwrap(getattr(owner, name, op))
        if isinstance(found, (BuiltinFunctionType, MethodDescriptorType)):
            return found
    return op._op


def writes_of(op: OpOverload) -> tuple[list[str], bool]:
    """The names of the op's `out` arguments, and whether it writes an operand in place."""
    written = [arg for arg in op._schema.arguments if arg.alias_info is not None and arg.alias_info.is_write]
    return [arg.name for arg in written if arg.kwarg_only], any(not arg.kwarg_only for arg in written)
