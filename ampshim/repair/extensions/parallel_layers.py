"""apex's DistributedDataParallel learns bf16, and its SyncBatchNorm takes the supplied arithmetic where it must."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable

import torch
from torch import Tensor

from ...builtin.parallel import SyncBatchNorm
from ...core.base.compat import NARROW, copy_each
from ...core.base.containers import float_dtypes
from ...core.base.state import Region, thread
from ...patching import Patches
from .borrowing import real, twin

_DDP = "apex.parallel.distributed"
_BFLOAT16 = "torch.cuda.BFloat16Tensor"


def apply(patches: Patches) -> None:
    # ROCm's knows bf16, and has another name for this function.
    if real(_DDP, "DistributedDataParallel") and real(_DDP, "split_half_float_double"):
        patches.wrap(sys.modules[_DDP], "split_half_float_double", _split)
        patches.wrap(real(_DDP, "DistributedDataParallel"), "forward", _forward)
    # The layer in plain Python, which apex falls back on, takes bf16.
    for name, lacks in (("optimized_sync_batchnorm", {torch.bfloat16}), ("sync_batchnorm", set())):
        module = f"apex.parallel.{name}"
        patches.when_imported(module, functools.partial(_wrap_batch_norm, patches, module, lacks))


def _split(call: Callable[..., list[list[Tensor]]], _: Any, args: Any, kwargs: Any) -> list[list[Tensor]]:
    """apex sorts the gradients into three types, and reduces no others."""
    missed = [grad for grad in args[0] if grad.dtype is torch.bfloat16]
    return call(*args, **kwargs) + ([missed] if missed else [])


def _forward(call: Callable[..., Any], wrapper: Any, args: Any, kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    # When it lays out its buckets, apex has one in the making for each type.
    slot = wrapper.param_type_to_tmp_i.setdefault(_BFLOAT16, len(wrapper.param_type_to_tmp_i))
    if len(getattr(wrapper, "tmp_buckets", ())) == slot:
        wrapper.tmp_buckets.append([])
        wrapper.tmp_numels.append(0)
    kernel = getattr(wrapper, "multi_tensor_scale", None)
    if kernel is not None and not isinstance(kernel, _CopyBack):
        wrapper.multi_tensor_scale = _CopyBack(kernel)
    return result


class _CopyBack:
    """The kernel that copies a reduced bucket to the gradients. In older builds of apex it refuses bf16."""

    def __init__(self, kernel: Callable[..., None]) -> None:
        self.kernel = kernel

    def __call__(self, chunk_size: int, flag: Tensor, lists: list[list[Tensor]], scale: float) -> None:
        if lists[0][0].dtype is torch.bfloat16 and scale == 1:
            copy_each(list(lists[1]), list(lists[0]))
        else:
            self.kernel(chunk_size, flag, lists, scale)


def _wrap_batch_norm(patches: Patches, name: str, lacks: set[torch.dtype], module: ModuleType) -> None:
    def forward(call: Callable[..., Tensor], layer: Any, args: Any, kwargs: Any) -> Tensor:
        dtypes = float_dtypes((*args, *kwargs.values(), layer.weight, layer.running_mean))
        if dtypes & (NARROW if thread.region is Region.FP32 else lacks):
            return SyncBatchNorm.forward(twin(layer, SyncBatchNorm), *args, **kwargs)
        return call(*args, **kwargs)

    if real(name, "SyncBatchNorm"):
        patches.wrap(module.SyncBatchNorm, "forward", forward)
