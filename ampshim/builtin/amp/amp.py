"""Rules for a user's own functions, and `amp.init()`."""

from __future__ import annotations

import torch

from ...core.base.compat import has_gpu
from ...core.base.imitation import imitate
from ...core.base.state import current, installation
from ...core.casts import wrappers
from ...core.torch_patches.applying import start_level
from ...patching import Function
from ...rules import Policy
from .._engine import levels
from ._amp_state import _amp_state
from .handle import AmpHandle, NoOpHandle


def half_function(fn: Function) -> Function:
    """Cast the function's tensor arguments to the level's 16-bit type."""
    return _decorate(fn, Policy.HALF)


def float_function(fn: Function) -> Function:
    """Cast the function's tensor arguments to fp32."""
    return _decorate(fn, Policy.FLOAT)


def promote_function(fn: Function) -> Function:
    """Cast the function's tensor arguments to the widest of their types."""
    return _decorate(fn, Policy.PROMOTE)


def register_half_function(module: object, name: str) -> None:
    """Apply `half_function` to `module.name` while amp is on."""
    _register(module, name, Policy.HALF)


def register_float_function(module: object, name: str) -> None:
    """Apply `float_function` to `module.name` while amp is on."""
    _register(module, name, Policy.FLOAT)


def register_promote_function(module: object, name: str) -> None:
    """Apply `promote_function` to `module.name` while amp is on."""
    _register(module, name, Policy.PROMOTE)


# ROCm's apex has these names. They can be aliases because a run has one 16-bit type, which the level chooses.
bfloat16_function = half_function
register_bfloat16_function = register_half_function


def _decorate(function: Function, policy: Policy) -> Function:
    return imitate(wrappers.for_policy(function, policy), function)


def _register(module: object, name: str, policy: Policy) -> None:
    if not callable(getattr(module, name, None)):
        raise ValueError(f"No function named {name} in module {module}. Pass the module and the function's name.")
    levels.registered[id(module), name] = module, policy
    if current.level.dtype is not None:
        wrappers.register(module, name, policy)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
    *,
    patch_type: torch.dtype = torch.float16,
) -> NoOpHandle:
    """apex's first API: switch O1's casts on, and return a handle that has `scale_loss`.

    `enable_caching` and `allow_banned` change no result here: no cast goes stale, and no op is banned.
    """
    if installation.bfloat16:
        patch_type, loss_scale = torch.bfloat16, 1.0
    start_level(levels.level_for(patch_type if enabled else None, is_o1=True, on_cpu=not has_gpu()))
    _amp_state.handle = handle = AmpHandle(loss_scale, verbose) if enabled else NoOpHandle()
    return handle
