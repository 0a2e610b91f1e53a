"""`state_dict()` of a 16-bit model: fp32 tensors, as in apex, through which the model can still be written."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from .base.compat import NARROW, is_capturing
from .base.protocols import State
from .copies import masters, saved_copies


def save_as_fp32(module: torch.nn.Module, state: State, prefix: str, metadata: object) -> None:
    """The state-dict hook. Pickled models refer to it by this name."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        saved = state.get(prefix + name)
        # With keep_vars, which tracing uses, the caller asked for the tensors themselves.
        if tensor is None or saved is tensor or not isinstance(saved, Tensor) or saved.dtype not in NARROW:
            continue
        saved_copies.before_copying(tensor)
        # A tensor made in inference mode has no version to watch.
        with torch.inference_mode(False) if hasattr(torch, "inference_mode") else contextlib.nullcontext():
            state[prefix + name] = copy = masters.full_precision(tensor)
            if not is_capturing() and not getattr(tensor, "is_inference", bool)():
                saved_copies.watch(tensor, copy)


def is_hooked(module: torch.nn.Module) -> bool:
    return save_as_fp32 in module._state_dict_hooks.values()


def hook(model: torch.nn.Module) -> None:
    for module in model.modules():
        if not is_hooked(module):
            module._register_state_dict_hook(save_as_fp32)
