"""Running a model's own forward through torch.compile, or uncompiled where that cannot be done safely.

A forward is compiled whole or not at all. All compiling is then over before any of the forward has run, so after a
failure it can run uncompiled without doing anything twice.
"""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..patching import Args, Function, Kwargs, Patches
from .base.compat import TORCH, is_capturing, is_compiling
from .base.containers import tensors_in
from .base.messages import warn_once
from .base.state import Level, Region, current, installation, thread
from .casts.regions import ENTERS_A_REGION
from .lowering import CURE, lower

# Older versions lack some of the settings that are made here and in `lower`.
_OLDEST = (2, 10)
_DYNAMO: dict[str, Any] = {
    # By default, a hook that is put on a layer after the first call would never run.
    "skip_nnmodule_hook_guards": False,
    "suppress_errors": False,
    # By default, NumPy's random numbers would come from torch's generator, whatever NumPy's seed.
    "use_numpy_random_stream": True,
    # `lower` cuts a graph for DDP. torch's own cuts cannot be combined with that.
    "optimize_ddp": False,
}
_LIBRARIES = (*(os.path.join(path, "") for path in (torch.__path__[0], Path(__file__).parents[1])), contextlib.__file__)


class _Skipped(Exception):
    """torch.compile has passed over the forward."""


def is_supported() -> bool:
    return TORCH >= _OLDEST


def require_support() -> None:
    if not is_supported():
        raise RuntimeError(
            f"Compiling models needs torch 2.10 or later, and this is torch {torch.__version__}. "
            f"Upgrade torch, or {CURE}, and unset AMPSHIM_COMPILE."
        )


def is_asked_for() -> bool:
    return installation.compiles


def keep_buffers(patches: Patches) -> None:
    """torch reads this setting again in the backward pass, which is outside the call that compiles."""
    from torch._functorch import config

    patches.on_undo(functools.partial(setattr, config, "donated_buffer", config.donated_buffer))
    config.donated_buffer = False


def is_compiled_by_script(model: torch.nn.Module) -> bool:
    return "_orig_mod" in model._modules or model._compiled_call_impl is not None


def _entry(inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    # If it passes over a function, torch.compile raises an error only after that has run.
    if not is_compiling():
        raise _Skipped("torch.compile is switched off")
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


class Compiled:
    """One model's compiled forward. It is given the model at each call, and so does not keep it alive."""

    def __init__(self) -> None:
        self.has_failed = False
        self._level: Level | None = None

    def suits(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether to compile the call that has these arguments, before their casts."""
        if self.has_failed or not installation.compiles or installation.watches:
            return False
        # A graph has the casts under which it was made, and torch.compile does not see a region change them.
        if thread.region is not Region.NORMAL or thread.rescue is not None:
            return False
        # A tracer or a dispatch mode wants to see each op.
        if is_capturing() or torch._C._len_torch_dispatch_stack():
            return False
        tracked = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
        # A reentrant checkpoint runs with grad off, and then again on leaves. Both runs must go the same way.
        if not torch.is_grad_enabled():
            return not tracked
        # A gradient penalty starts from a leaf, and differentiates twice, which compiled code cannot.
        return not any(each.is_leaf and type(each) is Tensor for each in tracked)

    def run(self, inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if is_capturing():
            return _uncompiled(inner, module, args, kwargs)
        try:
            return self._run_compiled(inner, module, args, kwargs)
        except Exception as error:
            if _has_started(error):
                raise
            reason = _describe(error)
        # An error of the script's own fails the compiler too. It is raised from here, and is no reason to give up.
        result = _uncompiled(inner, module, args, kwargs)
        self.has_failed = True
        warn_once(
            f"{type(module).__name__} runs uncompiled, since its forward cannot be compiled whole: {reason}. "
            f"Change that, or {CURE}."
        )
        return result

    def _run_compiled(self, inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        # torch.compile does not notice all that a new level changes.
        if current.level is not self._level:
            # torch keeps graphs, and counts recompilations, by code object, so each model gets one of its own.
            entry = FunctionType(_entry.__code__.replace(), globals())
            # `config.patch` would cost as much as a small model's call, and leaves a context variable behind each time.
            self._configure = torch._dynamo.config._make_closure_patcher(**_DYNAMO)
            self._function, self._level = torch.compile(entry, fullgraph=True, backend=lower), current.level
        restore = self._configure()
        before, thread.in_compiled_call = thread.in_compiled_call, True
        try:
            return self._function(inner, module, args, kwargs)
        finally:
            thread.in_compiled_call = before
            restore()


def _uncompiled(inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _has_started(error: Exception) -> bool:
    """Whether the error came from running the compiled code, and not from compiling it."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_inside = any(code.co_name == _entry.__name__ and code.co_filename == __file__ for code in codes)
    return is_inside and not isinstance(error, _Skipped)


def _describe(error: Exception) -> str:
    """The first line of torch's long message, and the last line of the script that it had reached."""
    cause = getattr(error, "inner_exception", None) or error.__cause__ or error
    text = str(cause).strip().partition("\n")[0].rstrip(".:") or type(cause).__name__
    text = ENTERS_A_REGION if _is_for_a_region(error) else text
    frames = [frame for frame in getattr(error, "real_stack", None) or () if not frame.filename.startswith(_LIBRARIES)]
    return f"{text} (at {frames[-1].filename}:{frames[-1].lineno})" if frames else text


def _is_for_a_region(error: BaseException | None) -> bool:
    """torch 2.10 gives the reason only in an error that it has since replaced."""
    return error is not None and (ENTERS_A_REGION in str(error) or _is_for_a_region(error.__context__))
