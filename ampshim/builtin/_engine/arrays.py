"""`.numpy()` for bf16, which NumPy lacks. A script that was written for fp16 expects it to work."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ...core.base.compat import base_of, storage_holders
from ...core.base.messages import warn_once
from ...patching import Args, Function, Kwargs


def to_numpy(call: Function, tensor: Tensor, args: Args, kwargs: Kwargs) -> Any:
    """The array is an fp32 copy where fp16's would share the tensor's memory, so no write to it may be lost unseen."""
    if tensor.dtype is not torch.bfloat16 or tensor.layout is not torch.strided:
        return call(*args, **kwargs)
    wide = tensor.float()
    array = wide.numpy(*args, **kwargs)
    # From another device, with `force=True`, the array is a copy in any dtype.
    if tensor.device.type != "cpu":
        return array
    root = base_of(tensor)
    is_shared = storage_holders(tensor) > storage_holders(wide.new_empty(1)) + (root is not tensor)
    if is_shared or type(tensor) is not Tensor:
        array.flags.writeable = False
    else:
        # Most often the tensor is a temporary, as in `output.cpu().numpy()`, so that a write loses nothing.
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        weakref.finalize(array, _compare, weakref.ref(root), place, wide.detach())
    return array


def _compare(find_root: weakref.ref[Tensor], place: tuple[Any, Any, Any], wide: Tensor) -> None:
    """The array is gone. If the tensor is not, they should have stayed equal."""
    root = find_root()
    if root is not None and not torch.allclose(root.detach().as_strided(*place).float(), wide, 0, 0, equal_nan=True):
        warn_once(
            "NumPy has no bf16, so .numpy() gave an fp32 copy, and a write to the array or to the tensor did not reach "
            "the other. Call .float() first, and use that tensor."
        )
