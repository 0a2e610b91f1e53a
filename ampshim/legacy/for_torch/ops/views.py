"""Views that torch once made, or once let a script write to. None of them is ever a copy."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ....core.base.compat import TORCH, base_of, is_capturing, storage_holders
from ....patching import Args, Function, Kwargs


def has_no_alias(base: Tensor, known: int = 0) -> bool:
    """Whether only this tensor, and `known` others, can read or write its memory."""
    if TORCH < (2, 1) or type(base) is not Tensor or is_capturing():
        return False
    # Memory that NumPy has seen cannot be resized. On some releases, a storage in a variable would count as an alias.
    if not base.untyped_storage().resizable() or (not base.is_cuda and base.is_shared()):
        return False
    # An op may keep its result for the backward pass. That alias is never written, and may stay as it is.
    saved = getattr(getattr(base.grad_fn, "_raw_saved_result", None), "data", None)
    known += isinstance(saved, Tensor) and saved is not base and saved.data_ptr() == base.data_ptr()
    return storage_holders(base) == storage_holders(torch.empty(1, device="cpu")) + known


def view(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """Many ops once gave a contiguous result, and now keep their input's strides. This lays it out the old way."""
    try:
        return call(*args, **kwargs)
    except RuntimeError as error:
        if "view size is not compatible" not in str(error) or not _lay_out(call, args, kwargs):
            raise
    return call(*args, **kwargs)


def _lay_out(call: Function, args: Args, kwargs: Kwargs) -> bool:
    """Move the tensor and its base to contiguous memory, if nothing else would be left behind, and if that helps."""
    tensor: Tensor = args[0]
    base = base_of(tensor)
    is_alike = tensor.dtype is base.dtype and not (tensor.is_conj() or base.is_conj())
    if not is_alike or (base.is_leaf and base.requires_grad) or not has_no_alias(base, tensor is not base):
        return False
    place = _place_in_contiguous(tensor, base)
    if place is None:
        return False
    moved = base.detach().contiguous()
    part = moved.as_strided(tensor.shape, *place)
    try:
        call(part, *args[1:], **kwargs)
    except RuntimeError:
        return False
    base.data, tensor.data = moved, part
    return True


def _place_in_contiguous(part: Tensor, base: Tensor) -> tuple[list[int], int] | None:
    """The strides and the offset that the part would have if the base were contiguous. None if there are none."""
    order = sorted((dim for dim in range(base.dim()) if base.shape[dim] > 1), key=base.stride)
    step = 1
    for dim in order:
        if base.stride(dim) != step:
            return None
        step *= base.shape[dim]

    def index(distance: int) -> list[int]:
        return [distance // base.stride(dim) % base.shape[dim] for dim in order]

    def distance(steps: Sequence[int]) -> int:
        return sum(count * base.shape[dim + 1 :].numel() for count, dim in zip(steps, order))

    start = int(part.storage_offset() - base.storage_offset())
    last = index(start)
    for size, stride in zip(part.shape, part.stride()):
        last = [at + (size - 1) * count for at, count in zip(last, index(stride))]
    # A part that runs over the end of one dimension into the next has no strides in another layout.
    if any(at >= base.shape[dim] for at, dim in zip(last, order)) or base.is_contiguous():
        return None
    return [distance(index(stride)) for stride in part.stride()], distance(index(start))


def pieces(call: Function, args: Args, kwargs: Kwargs) -> Any:
    """Lifts autograd's ban on writing to one of several views that an op made. They become views like any other."""
    result = call(*args, **kwargs)
    whole: Any = args[0] if args else None
    if is_capturing() or type(whole) not in (Tensor, torch.nn.Parameter) or whole.is_sparse or whole.is_nested:
        return result
    if not (whole.requires_grad and torch.is_grad_enabled() and all(map(Tensor._is_view, result))):
        return result
    autograd: Any = torch._C._autograd
    # Any other ban, such as on a view that was made under no_grad, is passed down as a slice would pass it.
    ban = autograd._get_creation_meta(whole) if whole._is_view() else autograd.CreationMeta.DEFAULT
    # After a write, autograd gives each view a new node, which it can do only for a node's first output.
    aliases = [piece[...] for piece in result]
    for alias in aliases:
        autograd._set_creation_meta(alias, ban)
    return type(result)(aliases)
