"""The casts that the calls of a layer in a loop share, with their nodes in the graph."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from ....core.base.compat import (
    autocast_dtype,
    convert,
    device_type,
    dispatch_key,
    is_excluded,
    is_traced_by_dynamo,
    is_tracing,
    is_transforming,
    may_have_pack_hooks,
    stream_handle,
)
from ....core.casts import weight_cache
from ....patching import Args, Function

# Calls that share a cast have their gradients summed in 16 bits, so after this many a new cast takes over. The sum's
# rounding error then stays below one part in 128.
MOST_CALLS = {torch.float16: 32, torch.bfloat16: 4}
# These are the builtins themselves, whatever guards their names in torch have.
_BUILTINS: Any = torch._C._VariableFunctions
_addmm, _mm = _BUILTINS.addmm, _BUILTINS.mm
_FLOAT32, _STRIDED = torch.float32, torch.strided


class Casts:
    """The casts of one call's parameters, which the next calls with the same parameters use too."""

    def __init__(self, params: Sequence[Tensor], dtype: torch.dtype, weight: Tensor | None) -> None:
        """`weight` is the one among the parameters that an affine op transposes."""
        self._dtype, self._calls, self._most_calls = dtype, 1, MOST_CALLS[dtype]
        self._device, self._index = device_type(params[0]), params[0].get_device()
        self._key = dispatch_key(self._device)
        copies = [weight_cache.cast_into_shared_memory(each, dtype) for each in params]
        self._copies = dict(zip(map(id, params), copies))
        # These aliases have versions of their own, so autograd does not mind the refills.
        self._targets, self._sources = [each.data for each in copies], [each.data for each in params]
        self._marks = [(each, each._version, each.requires_grad, data) for each, data in zip(params, self._sources)]
        self._weight, self._transposed = weight, None
        if weight is not None and weight.ndim == 2:
            self._transposed = self._copies[id(weight)].t()
        # Autograd may save these, and a library that offloads saved tensors may then empty one, or its storage.
        self._lent = [(each, each.data_ptr()) for each in copies]

    def refill(self) -> bool:
        """Fill the copies afresh, unless the call needs new ones. A write through `.data` leaves no trace."""
        if is_traced_by_dynamo() or is_transforming() or is_tracing() or torch._C._len_torch_dispatch_stack():
            return False
        if self._calls >= self._most_calls or is_excluded(self._key) or autocast_dtype(self._device) is not self._dtype:
            return False
        # Only the default stream shares copies.
        if self._index >= 0 and stream_handle(self._index):
            return False
        for param, version, requires_grad, data in self._marks:
            if param._version != version or param.requires_grad is not requires_grad or not param.is_set_to(data):
                return False
        for tensor, address in self._lent:
            if tensor.data_ptr() != address:
                return False
        if self._calls == 1:
            for param, *_ in self._marks:
                weight_cache.note_rewrite(self._copies[id(param)], param)
        if self._calls <= weight_cache.FEW_USES:
            weight_cache.add_uses(self._copies)
        self._calls += 1
        _BUILTINS._foreach_copy_(self._targets, self._sources)
        return True

    def put_into(self, args: Args) -> tuple[Any, ...]:
        return tuple(map(self._copies.get, map(id, args), args))

    def run_affine(self, function: Function, args: Args) -> Any:
        """On a matrix, run the product that `function` would, so that the calls share the weight's transpose too."""
        data, bias, transposed = args[0], args[2] if len(args) == 3 else None, self._transposed
        is_matrix = type(data) is Tensor and data.ndim == 2 and data.layout is _STRIDED and not data.is_nested
        has_weight = transposed is not None and 1 < len(args) <= 3 and args[1] is self._weight
        # A hook that offloads a transpose may empty it, since each call would have its own.
        if not (is_matrix and has_weight and (bias is None or type(bias) is Parameter)) or may_have_pack_hooks():
            return function(*self.put_into(args))
        if data.dtype is not self._dtype:
            if data.dtype is not _FLOAT32:
                return function(*self.put_into(args))
            # A script may have taken the product's own rule out of apex's lists.
            data = convert(data, self._dtype)
        return _mm(data, transposed) if bias is None else _addmm(self._copies[id(bias)], data, transposed)
