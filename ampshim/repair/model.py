"""Replacing the closures and hooks that apex leaves on a model."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..core import state_dicts
from ..core.base import arguments
from ..core.base.compat import NARROW
from ..core.forward import cast_forward, own_forward
from ..patching import Patches
from .apex_modules import amp, by_name


def apply(patches: Patches) -> None:
    patches.wrap(amp("frontend"), "_initialize", _initialize)


def _initialize(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    given = by_name(call, args, kwargs)
    models = arguments.model_list(given["models"])
    forwards = [own_forward(model) for model in models]
    result = call(*args, **kwargs)
    dtype = given["properties"].cast_model_type or None
    outputs = given["cast_model_outputs"] or (dtype and torch.float32)
    for model, forward in zip(models, forwards):
        if outputs is not None:
            cast_forward(model, forward, dtype, outputs)
        _remove_hooks(model)
        if dtype in NARROW:
            state_dicts.hook(model)
    return result


def _remove_hooks(model: torch.nn.Module) -> None:
    for module in model.modules():
        hooks = module._state_dict_hooks
        for key in [key for key, hook in hooks.items() if type(hook).__name__ == "O2StateDictHook"]:
            del hooks[key]
