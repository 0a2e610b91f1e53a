"""Importing an apex that is older than its torch."""

from __future__ import annotations

import collections.abc
import importlib
import importlib.util
import math
import sys
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from ..core.base.imitation import lookup
from ..core.base.state import installation
from ..installer.detection import Kind, find_apex, loaded_modules
from ..patching import Patches
from .apex_modules import amp

_SIX = {"container_abcs": collections.abc, "string_classes": (str, bytes), "int_classes": int, "inf": math.inf}


def import_apex(patches: Patches, *, keep: bool = True) -> None:
    """Import the real apex. A failure leaves nothing of it loaded. Without `keep`, nor does `patches.undo`.

    The built-in engine does not keep it, because that apex is built around an `apex.amp` of ampshim's.
    """
    # The remains of an import that failed before ampshim was there would be taken for whole modules.
    if "apex" not in sys.modules:
        _unload(name for name in loaded_modules() if keep or name.split(".")[1] != "amp")
    before = set(loaded_modules())
    temporary = Patches()
    try:
        if "imports" not in installation.skipped:
            _restore_six(temporary)
        importlib.import_module("apex")
        importlib.import_module("apex.amp")
    except BaseException:
        _unload(set(loaded_modules()) - before)
        raise
    finally:
        temporary.undo()
    # One without amp stays: importing it twice redefines its operators, and leaves stale ids in TorchScript's table.
    if not keep and "apex" not in before and find_apex().kind is Kind.WITH_AMP:
        patches.on_undo(lambda: _unload(set(loaded_modules()) - before))


def _unload(names: Any) -> None:
    for name in list(names):
        del sys.modules[name]


def _restore_six(patches: Patches) -> None:
    """torch 1.9 cut `torch._six` down, and 2.0 removed it. It is back only while apex is imported."""
    if importlib.util.find_spec("torch._six") is None:
        patches.set(sys.modules, "torch._six", importlib.util.module_from_spec(ModuleSpec("torch._six", None)))
        patches.set(torch, "_six", sys.modules["torch._six"])
    six = importlib.import_module("torch._six")
    for name, value in _SIX.items():
        if not hasattr(six, name):
            patches.set(six, name, value)


def is_outdated() -> bool:
    uses_six = hasattr(amp("_initialize"), "string_classes") and importlib.util.find_spec("torch._six") is None
    return uses_six or _uses_backends()


def _uses_backends() -> bool:
    return "backends" in amp("utils").has_func.__code__.co_names and not hasattr(torch.nn, "backends")


def replace_backends(patches: Patches) -> None:
    """The apex of 2019 asks, of every function that it wraps, whether it belongs to `torch.nn.backends`."""
    if _uses_backends():
        patches.wrap(amp("utils"), "has_func", lambda _, __, args, kwargs: lookup(*args) is not None)
        patches.wrap(amp("utils"), "get_func", lambda _, __, args, kwargs: lookup(*args))
