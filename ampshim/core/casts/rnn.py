"""Casting the arguments of torch's RNN kernels, so that cuDNN still finds its weights in one buffer."""

from __future__ import annotations

from typing import Iterator, Sequence

import torch
from torch import Tensor

from ...patching import Args
from ...rules import Policy, Rule
from ..base.compat import FLOATS, RULES, TORCH, is_capturing
from ..base.containers import map_arguments
from ..base.state import current
from . import weight_cache


def weights_index(rule: Rule, args: Args) -> int:
    """Where the weights stand. The packed form has its batch sizes in second place."""
    packed = not rule.is_cell and isinstance(args[1], Tensor) and args[1].dtype not in FLOATS
    return 3 if packed else 2


def cast_arguments(rule: Rule, args: Args, dtype: torch.dtype) -> list[object]:
    def cast(tensor: Tensor) -> Tensor:
        if tensor.dtype is dtype or tensor.dtype not in FLOATS:
            return tensor
        return weight_cache.cast_cached(tensor, dtype) if current.level.is_o1 else tensor.to(dtype)

    flat_at = None if rule.is_cell else weights_index(rule, args)
    return [cast_flat(arg, dtype) if i == flat_at else map_arguments(cast, arg) for i, arg in enumerate(args)]


def cast_flat(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Cast weights. If they share a buffer, so do the results, at the same offsets.

    cuDNN compacts its weights on every call, with a warning, unless it finds that layout. A layer
    without biases still has room for them there, and that room must hold zeros.
    """
    size = _buffer_size(weights)
    if size is None or all(weight.dtype is dtype for weight in weights):
        return [weight_cache.cast_shared(weight, dtype) for weight in weights]
    pieces: list[Tensor] = []
    position, end = {}, 0
    for weight in sorted(weights, key=lambda weight: int(weight.storage_offset())):
        start = int(weight.storage_offset())
        # Weights that are tied or overlap are in no layout of cuDNN's.
        if start < end:
            return [weight_cache.cast_shared(each, dtype) for each in weights]
        if start > end:
            pieces.append(weight.new_zeros(start - end))
        position[id(weight)] = len(pieces)
        pieces.append(weight.view(-1))
        end = start + weight.numel()
    if size > end:
        pieces.append(weights[0].new_zeros(size - end))
    parts = weight_cache.cast_shared(torch.cat(pieces), dtype, weights).split([piece.numel() for piece in pieces])
    return [parts[position[id(weight)]].view(weight.shape) for weight in weights]


def _buffer_size(weights: Sequence[Tensor]) -> int | None:
    """The length of the one buffer that holds these weights and little else, if there is one."""
    if is_capturing() or any(type(weight) not in (Tensor, torch.nn.Parameter) for weight in weights):
        return None
    if not all(weight.is_contiguous() and weight.dtype is weights[0].dtype for weight in weights):
        return None
    width = weights[0].element_size()
    if len({weight.data_ptr() - weight.storage_offset() * width for weight in weights}) != 1:
        return None
    size = weights[0].untyped_storage().nbytes() // width if TORCH >= (2, 0) else weights[0].storage().size()
    return int(size) if size <= 2 * sum(weight.numel() for weight in weights) else None


def entry_points() -> Iterator[tuple[object, str, Rule]]:
    """The owner, the key and the rule of each place where torch.nn's RNNs look a kernel up."""
    places = vars(torch.nn.modules.rnn)
    yield from ((places["_VF"], rule.name, rule) for rule in RULES.values() if rule.policy is Policy.RNN)
    yield from ((places["_rnn_impls"], key, RULES[key.lower()]) for key in places.get("_rnn_impls", ()))
