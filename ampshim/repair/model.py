"""apex's checks of a model, and the closures and hooks that it leaves on one."""

from __future__ import annotations

from types import SimpleNamespace

import torch

from ..core import state_dicts
from ..core.base.compat import NARROW
from ..core.forward import cast_forward
from ..patching import Args, Function, Kwargs
from .apex_modules import amp, amp_state, by_name


def refuse_early(models: list[torch.nn.Module]) -> None:
    """Run apex's checks before the level ends. With `hard_override` they only print, and once is enough."""
    if not amp_state().hard_override:
        amp("_initialize").check_models(models)
        if not getattr(amp_state(), "allow_incoming_model_not_fp32", False):
            amp("_initialize").check_params_fp32(models)


def check_params(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    """apex takes an fp16 buffer for a sign of `model.half()`, so it is shown the model without those."""
    for model in by_name(call, args, kwargs)["models"]:
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if buffer.dtype is not torch.float16]
        call([SimpleNamespace(named_parameters=model.named_parameters, named_buffers=buffers.copy)])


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
