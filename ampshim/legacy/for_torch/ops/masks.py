"""Until torch 1.2, a comparison gave uint8, which served as a mask and as a number alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....core.base.compat import is_capturing, is_compiling
from ....patching import Args, Function, Kwargs
from ...hints import tell_once
from ..seen import so_far
from ..signatures import converted, given

_INVERSE = "`~` of a uint8 tensor gives 255 and 254, where torch 1.1 gave 1 and 0."


def _is(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype is dtype


def _as_mask(value: Any) -> Any:
    if not _is(value, torch.uint8):
        return value
    if so_far.uint8_inverse and not is_capturing() and ((value > 1) & (value < 254)).any():
        raise RuntimeError(f"This mask may come from arithmetic on `~mask`. {_INVERSE} Write `mask == 0` for it.")
    # `~` once turned a mask's 1 into 0. It now gives 254, which must still count as false.
    return (value != 0) & (value != 254)


def masked(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    return call(*converted(args, kwargs, 1, "mask", _as_mask), **kwargs)


def attention_mask(call: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    return call(*converted(args, kwargs, 0, "mask", _as_mask), **kwargs)


def wide_attention_mask(call: Function, args: Args, kwargs: Kwargs) -> object:
    """The mask was added in place, so its own dtype did not matter."""
    query, padding = given(args, kwargs, 0, "query"), given(args, kwargs, 14, "key_padding_mask")
    if _is(given(args, kwargs, 16, "attn_mask"), torch.float64) and not _is(query, torch.float64):
        is_added = isinstance(padding, Tensor) and padding.is_floating_point()
        if not is_added or is_capturing() or not (padding == 1).any():
            args = converted(args, kwargs, 16, "attn_mask", lambda mask: mask.to(query.dtype))
    return call(*args, **kwargs)


def put(call: Function, args: Args, kwargs: Kwargs) -> object:
    """A uint8 index still works, except where torch hands the write to masked_fill_."""
    try:
        return call(*args, **kwargs)
    except RuntimeError as error:
        if "only supports boolean masks" not in str(error):
            raise
    return call(*converted(args, kwargs, 1, "indices", _as_masks), **kwargs)


def _as_masks(index: Any) -> Any:
    return tuple(map(_as_mask, index)) if isinstance(index, (tuple, list)) else _as_mask(index)


def combine(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """A comparison's result has no room for a uint8 one, as in `mask &= other`."""
    if _is(given(args, kwargs, 1, "other"), torch.uint8) and _is(args[0], torch.bool):
        args = converted(args, kwargs, 1, "other", _as_mask)
    return call(*args, **kwargs)


def invert(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if _is(args[0], torch.uint8) and not is_compiling():
        so_far.uint8_inverse = True
        tell_once(
            f"{_INVERSE} masked_fill, masked_select and masked_scatter allow for that, at the cost of a sync, but an "
            "index, a sum or a product does not. For a mask, write `mask == 0`."
        )
    return call(*args, **kwargs)


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        return int(value)
    return value.to(torch.uint8) if _is(value, torch.bool) else value


def subtract(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    return subtract_in_place(call, converted(args, kwargs, 0, "input", _as_number), kwargs)


def subtract_in_place(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    # In the oldest form, `sub(1, other)`, the operand comes last.
    last = max(len(args) - 1, 1)
    return call(*converted(args, kwargs, last, "other", _as_number), **kwargs)


def count(call: Function, args: Args, kwargs: Kwargs) -> object:
    return call(*converted(args, kwargs, 0, "input", _as_number), **kwargs)
