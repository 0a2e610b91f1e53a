"""The policies of the ops that multiply matrices, and so gain from 16 bits."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ....patching import Args, Kwargs
from ...base.compat import CPU_LACKS_MORE, FLOATS, NARROW, autocast_dtype, is_capturing
from ...base.containers import float_dtypes, has_sparse
from ...base.state import Region, current, thread
from .. import rnn, weight_cache
from . import constants
from .common import Call, Promote, caster, is_mixed


class Product(Promote):
    """Runs in 16 bits at O1. At other levels, operands of mixed dtypes follow the weight."""

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        rule = self.rule
        if rule.added and current.level.is_o1:
            return True
        # Every layer of a model calls with (input, weight, bias, ...), so that form is looked at first.
        if rule.weight_at == 1 and len(args) > 2 and not kwargs:
            data, weight, bias = args[:3]
            if isinstance(data, Tensor) and isinstance(weight, Tensor) and data.dtype is weight.dtype:
                if bias is None or (isinstance(bias, Tensor) and bias.dtype is data.dtype):
                    return False
        if rule.sparse:
            # Under autocast, torch's own kernel sees to dense operands.
            return has_sparse(args) or (not current.level.autocast and is_mixed(args, kwargs))
        return is_mixed(args, kwargs)

    def shortcut(self, args: Args, kwargs: Kwargs, device: str, in_place: bool) -> Args | None:
        dtype = autocast_dtype(device)
        if self.rule.takes_equation:
            equation, operands = args
            dtypes = {each.dtype for each in operands}
            if dtypes == {dtype, torch.float32} and dtype in NARROW and _contracts(equation):
                cast = weight_cache.cast_shared
                return equation, [each if each.dtype is dtype else cast(each, dtype) for each in operands]
        else:
            dtypes = float_dtypes((*args, *kwargs.values()) if kwargs else args)
        return args if dtypes == {dtype} and not (self.rule.sparse and has_sparse(args)) else None

    def apply(self, call: Call) -> Any:
        # Unlike the added rules, apex's own cast a call that has only fp32 tensors too.
        if call.o1_dtype and not self.rule.added and not call.written and call.args[0].dtype is not torch.float64:
            return self.run_in(call, call.o1_dtype)
        return super().apply(call)

    def lacks_kernel(self, call: Call) -> bool:
        return self.rule.sparse and has_sparse(call.args)

    def target(self, call: Call) -> torch.dtype | None:
        if thread.region is Region.FP32 or torch.float64 in call.dtypes or call.written:
            return super().target(call)
        mixed = len(call.dtypes) > 1
        if mixed and self.rule.takes_equation and not _contracts(call.args[0]):
            return None
        if call.o1_dtype is not None:
            return None if call.dtypes == {call.o1_dtype} else call.o1_dtype
        if mixed and thread.region is Region.NORMAL:
            return current.level.dtype if current.level.is_o1 else self.weight_dtype(call) or torch.float32
        return super().target(call)

    def run_in(self, call: Call, target: torch.dtype) -> Any:
        if self.rule.mask_at is not None and "beta" not in call.kwargs:
            call.args = constants.with_fitted_mask(call.args, self.rule.mask_at, target)
        cast = caster(target)

        def cast_or_share(tensor: Tensor) -> Tensor:
            shares = target in NARROW and tensor.dtype is torch.float32
            return weight_cache.cast_shared(tensor, target) if shares else cast(tensor)

        return call.run(cast_or_share if call.o1_dtype else cast)

    def weight_dtype(self, call: Call) -> torch.dtype | None:
        """The dtype of the call's weight: the argument in that place, or else a parameter or a view of one."""
        place = self.rule.weight_at
        if place is not None:
            weight: Tensor = call.args[place] if len(call.args) > place else call.kwargs["weight"]
            return weight.dtype
        for arg in (*call.args, *call.kwargs.values()):
            for tensor in arg if isinstance(arg, (list, tuple)) else [arg]:
                if isinstance(tensor, Tensor) and tensor.dtype in NARROW:
                    if isinstance(tensor, Parameter) or isinstance(tensor._base, Parameter):
                        return tensor.dtype
        return None


class Recurrent(Product):
    """The same for an RNN, whose weights must stay in one buffer. torch.nn passes no keywords to those."""

    def weight_dtype(self, call: Call) -> torch.dtype | None:
        if call.kwargs:
            return super().weight_dtype(call)
        return min(float_dtypes([call.args[rnn.weights_index(self.rule, call.args)]]), key=str)

    def run_in(self, call: Call, target: torch.dtype) -> Any:
        if call.kwargs:
            return super().run_in(call, target)
        return call.function(*rnn.cast_arguments(self.rule, call.args, target))


class Attention(Product):
    """The same for query, key and value. The mask follows the query, and its finite constants stay finite."""

    def act(self, call: Call) -> Any:
        names = ("query", "key", "value", "attn_mask")
        given = {**dict(zip(names, call.args)), **call.kwargs}
        operands = [given[name] for name in names[:3]]
        product = Call(call.function, operands, {}, call.o1_dtype, dtypes=float_dtypes(operands))
        target = self.target(product) if product.dtypes & NARROW else None
        new = {name: caster(target)(given[name]) if target else given[name] for name in names[:3]}
        query, mask = new["query"], given.get("attn_mask")
        # Today's CPU kernel takes an fp32 mask as it is. CUDA's fused kernels want the query's dtype.
        if mask is not None and mask.dtype in FLOATS and mask.dtype is not query.dtype:
            if mask.dtype is not torch.float32:
                new["attn_mask"] = mask.to(query.dtype)
            elif query.dtype in NARROW and (query.device.type != "cpu" or CPU_LACKS_MORE):
                new["attn_mask"] = _narrow_mask(mask, query.dtype)
        return call.run_with(names, new)


def _narrow_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask that was expanded over batches or heads stays so, unless each of its entries needs a gradient."""
    compact = mask
    if not (mask.requires_grad or is_capturing()):
        # CUDA's fused kernels want a stride of 1 in the last dimension.
        for dim, stride in enumerate(mask.stride()[:-1]):
            if stride == 0 and mask.shape[dim] > 1:
                compact = compact.narrow(dim, 0, 1)
    narrow = torch.where(compact == -math.inf, compact, compact.clamp(min=torch.finfo(dtype).min)).to(dtype)
    return narrow if compact is mask else narrow.expand(mask.shape)


def _contracts(equation: object) -> bool:
    """Whether an einsum sums over an index of two operands. If not, it only multiplies, which promotes."""
    if not isinstance(equation, str):
        return True
    operands, _, result = equation.partition("->")
    seen: set[str] = set()
    shared: set[str] = set()
    for term in operands.split(","):
        letters = set(term).difference(result, ". ")
        shared |= seen & letters
        seen |= letters
    return bool(shared) or ("->" in equation and operands.count("...") > 1 and "..." not in result)
