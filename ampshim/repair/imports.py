"""Running an apex that is older than its torch."""

from __future__ import annotations

import importlib.util
import sys

import torch

from ..core.base.imitation import lookup
from ..patching import Args, Function, Kwargs
from .apex_modules import amp


def has_real_apex() -> bool:
    """The supplied package has no folder to search."""
    return bool(sys.modules["apex"].__path__)


def is_outdated() -> bool:
    uses_six = hasattr(amp("_initialize"), "string_classes") and importlib.util.find_spec("torch._six") is None
    return uses_six or uses_backends()


def uses_backends() -> bool:
    """The apex of 2019 asks, of every function that it wraps, whether it belongs to `torch.nn.backends`."""
    return "backends" in amp("utils").has_func.__code__.co_names and not hasattr(torch.nn, "backends")


def has_func(call: Function, _: None, args: Args, kwargs: Kwargs) -> bool:
    return lookup(*args) is not None


def get_func(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    return lookup(*args)
