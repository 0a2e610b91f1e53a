"""Checking models and casting their weights."""

from __future__ import annotations

from typing import Sequence

import torch
from torch.ao.quantization import FakeQuantizeBase, ObserverBase
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ...core import state_dicts
from ...core.base.compat import NARROW, is_lazy
from ...core.copies import masters
from ...core.torch_patches.applying import When, apply

# The moving averages of quantization's observers would stall in 16 bits, as a batch norm's would.
_KEEP_FP32 = (_BatchNorm, FakeQuantizeBase, ObserverBase)


def check(models: Sequence[Module], dtype: torch.dtype | None, *, allow_narrow: bool) -> None:
    """`dtype` is the 16-bit type that the weights are about to take, if any."""
    for model in models:
        for path, module in model.named_modules():
            if dtype and isinstance(module, DistributedDataParallel) and not state_dicts.is_hooked(module.module):
                raise RuntimeError(
                    "The model is already inside DistributedDataParallel, whose buckets are laid out for fp32. "
                    "Call amp.initialize first, and wrap the model that it returns."
                )
            if allow_narrow or state_dicts.is_hooked(module):
                continue
            for name, tensor in module.named_parameters(recurse=False):
                if tensor.dtype in NARROW:
                    raise RuntimeError(
                        f"Found {path + '.' if path else ''}{name} with type {tensor.dtype}, expected torch.float32. "
                        "Do not call .half() on a model before amp.initialize, which does the casting."
                    )


def cast(model: Module, dtype: torch.dtype, *, keep_batchnorm: bool) -> None:
    if dtype is torch.float32:
        restore(model)
    elif dtype is torch.bfloat16:
        apply(When.BFLOAT16)
    if not keep_batchnorm:
        # Not `to(dtype)`, which would make complex weights real. Modules hook these methods to cast other tensors.
        method = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float64: "double"}.get(dtype, "float")
        getattr(model, method)()
        return
    for module in model.modules():
        cast_own(module, torch.float32 if isinstance(module, _KEEP_FP32) else dtype)


def cast_own(module: Module, dtype: torch.dtype) -> None:
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor.is_floating_point() and tensor.dtype is not dtype:
            if is_lazy(tensor):
                tensor.data = tensor.data.to(dtype)
                continue
            grad = tensor.grad if tensor.is_leaf else None
            widens = tensor.dtype in NARROW and dtype is torch.float32
            tensor.data = masters.full_precision(tensor) if widens else tensor.detach().to(dtype)
            if grad is not None:
                tensor.grad = grad.to(dtype)
    if isinstance(module, torch.nn.RNNBase):
        module.flatten_parameters()


def restore(model: Module) -> None:
    """Give a model that an earlier initialize cast its fp32 weights back."""
    for module in model.modules():
        if state_dicts.is_hooked(module):
            cast_own(module, torch.float32)
