"""Replacing the closures and hooks that apex leaves on a model."""

from __future__ import annotations

import torch

from ..core import state_dicts
from ..core.base.compat import NARROW
from ..core.forward import cast_forward
from ..patching import Function


def repair(
    model: torch.nn.Module, forward: Function | None, dtype: torch.dtype | None, outputs: torch.dtype | None
) -> None:
    """`forward` is the attribute that the model had before apex set it up, and `dtype` that of its weights now."""
    if outputs or dtype:
        cast_forward(model, forward, dtype, outputs or torch.float32)
    for module in model.modules():
        hooks = module._state_dict_hooks
        for key in [key for key, hook in hooks.items() if type(hook).__name__ == "O2StateDictHook"]:
            del hooks[key]
    if dtype in NARROW:
        state_dicts.hook(model)
