"""apex's DistributedDataParallel learns bf16, and its SyncBatchNorm takes the supplied arithmetic where it must."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from ...builtin.parallel import SyncBatchNorm
from ...core.base.compat import NARROW, copy_each
from ...core.base.containers import float_dtypes
from ...core.base.state import Region, thread
from ...patching import Args, Function, Kwargs
from .borrowing import real, twin

_DDP = "apex.parallel.distributed"
_BFLOAT16 = "torch.cuda.BFloat16Tensor"


def is_nvidias() -> bool:
    """ROCm's DDP knows bf16, and has another name for this function."""
    return real(_DDP, "split_half_float_double") is not None


def split(call: Function, _: None, args: Args, kwargs: Kwargs) -> list[list[Tensor]]:
    """apex sorts the gradients into three types, and reduces no others."""
    missed = [grad for grad in args[0] if grad.dtype is torch.bfloat16]
    return call(*args, **kwargs) + ([missed] if missed else [])


def forward(call: Function, wrapper: Any, args: Args, kwargs: Kwargs) -> object:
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


def batch_norm(call: Function, layer: SyncBatchNorm, args: Args, kwargs: Kwargs, takes_bf16: bool = True) -> Tensor:
    dtypes = float_dtypes((*args, *kwargs.values(), layer.weight, layer.running_mean))
    if dtypes & NARROW if thread.region is Region.FP32 else torch.bfloat16 in dtypes and not takes_bf16:
        return SyncBatchNorm.forward(twin(layer, SyncBatchNorm), *args, **kwargs)
    return call(*args, **kwargs)


compiled_batch_norm = functools.partial(batch_norm, takes_bf16=False)
