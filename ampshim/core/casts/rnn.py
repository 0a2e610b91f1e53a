"""Casting the arguments of torch's RNN kernels, so that cuDNN still finds its weights in one buffer."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...patching import Args, Patches
from ...rules import Policy, Rule
from ..base.compat import FLOATS, NARROW, TORCH, autocast_enabled, is_capturing, set_autocast_enabled
from ..base.containers import float_dtypes, map_arguments
from ..base.imitation import imitate, lookup, replace
from ..base.state import Region, run, thread
from . import weight_cache
from .rule_table import RULES

_DATA: Any = Tensor.data


def weights_index(rule: Rule, args: Args) -> int:
    """Where the weights stand. The packed form has its batch sizes in second place."""
    packed = not rule.is_cell and isinstance(args[1], Tensor) and args[1].dtype not in FLOATS
    return 3 if packed else 2


def cast_arguments(rule: Rule, args: Args, dtype: torch.dtype) -> list[Any]:
    def cast(tensor: Tensor) -> Tensor:
        if tensor.dtype is dtype or tensor.dtype not in FLOATS:
            return tensor
        return weight_cache.cast(tensor, dtype) if run.ambient else tensor.to(dtype)

    flat_at = None if rule.is_cell else weights_index(rule, args)
    return [cast_flat(arg, dtype) if i == flat_at else map_arguments(cast, arg) for i, arg in enumerate(args)]


def cast_flat(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Cast weights. If they share a buffer, so do the results, at the same offsets.

    cuDNN compacts its weights on every call, with a warning, unless it finds that layout. A layer
    without biases still has room for them there, and that room must hold zeros.
    """
    size = _buffer_size(weights)
    if size is None or all(weight.dtype is dtype for weight in weights):
        return [weight.to(dtype) for weight in weights]
    pieces: list[Tensor] = []
    position, end = {}, 0
    for weight in sorted(weights, key=lambda weight: int(weight.storage_offset())):
        start = int(weight.storage_offset())
        if start < end:  # tied or overlapping: no layout of cuDNN's
            return [weight.to(dtype) for weight in weights]
        if start > end:
            pieces.append(weight.new_zeros(start - end))
        position[id(weight)] = len(pieces)
        pieces.append(weight.view(-1))
        end = start + weight.numel()
    if size > end:
        pieces.append(weights[0].new_zeros(size - end))
    parts = torch.cat(pieces).to(dtype).split([piece.numel() for piece in pieces])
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


def allow_mixed_input(patches: Patches) -> None:
    """Let input of another dtype through nn.RNNBase's check, whenever a rule is about to cast it."""
    original = torch.nn.RNNBase.check_input

    def check_input(self: Any, input: Tensor, batch_sizes: Any) -> None:
        weight = self._flat_weights[0]
        casts = thread.region is Region.FP32 or (run.dtype and (thread.region is Region.NORMAL or not run.ambient))
        if casts and weight is not None and input.dtype != weight.dtype and input.dtype in FLOATS:
            if torch.float64 not in (input.dtype, weight.dtype):
                input = weight.new_empty(()).expand(input.shape)
        original(self, input, batch_sizes)

    patches.set(torch.nn.RNNBase, "check_input", imitate(check_input, original))


def flatten_bfloat16(patches: Patches) -> None:
    """`flatten_parameters` passes over bf16, though cuDNN runs it, and then compacts the weights on every call.

    The layout depends only on an element's size, so torch is asked to lay out the same bits as fp16.
    """
    original = torch.nn.RNNBase.flatten_parameters

    def flatten_parameters(self: Any) -> None:
        weights = self._flat_weights
        plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in weights)
        if not plain or is_capturing() or not all(each.is_cuda and each.dtype is torch.bfloat16 for each in weights):
            return original(self)
        twin = object.__new__(type(self))
        # A buffer made in inference mode would turn the weights into tensors that cannot be trained.
        with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
            vars(twin).update(vars(self), _flat_weights=[weight.detach().view(torch.float16) for weight in weights])
            original(twin)
            for weight, laid_out in zip(weights, twin._flat_weights):
                if laid_out.data_ptr() != weight.data_ptr():
                    # Not `weight.data =`, which would tell the master of a write.
                    _DATA.__set__(weight, laid_out.view(torch.bfloat16))

    patches.set(torch.nn.RNNBase, "flatten_parameters", imitate(flatten_parameters, original))


def repair_native_autocast(patches: Patches) -> None:
    """torch 1.6's autocast hands half input to fp32 weights. Casting input and state up leaves the weights flat."""

    def widening(rule: Rule, original: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            if float_dtypes([args[weights_index(rule, args)]]) != {torch.float32} or not float_dtypes(args) & NARROW:
                return original(*args)
            # A cell calls linear inside, which autocast would turn to half again.
            enabled = autocast_enabled("cuda")
            set_autocast_enabled("cuda", False)
            try:
                return original(*cast_arguments(rule, args, torch.float32))
            finally:
                set_autocast_enabled("cuda", enabled)

        return kernel

    for owner, key, rule in entry_points():
        replace(patches, owner, key, widening(rule, lookup(owner, key)))
