"""Changes to torch.nn's RNNs, around the kernels that the cast rules see to."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import RNNBase

from ...patching import Args, Function, Kwargs, Patches
from ...rules import Rule
from ..base.compat import NARROW, autocast_enabled, is_capturing, set_autocast_enabled
from ..base.containers import float_dtypes
from ..base.imitation import lookup, replace
from ..base.state import Region, current, thread
from ..casts import rnn

_CAST = NARROW | {torch.float32}


def check_input(call: Function, module: RNNBase, args: Args, kwargs: Kwargs) -> None:
    """Whenever a rule is about to cast the input, the check is shown a stand-in that has the weights' dtype."""
    weight, level, region = module._flat_weights[0], current.level, thread.region
    casts = region is Region.FP32 or (level.dtype and (region is Region.NORMAL or not level.is_o1))
    given = {**dict(zip(("input", "batch_sizes"), args)), **kwargs}
    if casts and weight is not None and given["input"].dtype in _CAST - {weight.dtype} and weight.dtype in _CAST:
        given["input"] = weight.new_empty(()).expand(given["input"].shape)
    call(**given)


def flatten_parameters(call: Function, module: RNNBase, args: Args, kwargs: Kwargs) -> None:
    """torch passes over bf16, though cuDNN runs it, and then compacts the weights on every call.

    The layout depends only on an element's size, so torch is asked to lay out the same bits as fp16.
    """
    weights: list[Tensor] = vars(module)["_flat_weights"]
    plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in weights)
    if not plain or is_capturing() or not all(each.is_cuda and each.dtype is torch.bfloat16 for each in weights):
        return call()
    twin = object.__new__(type(module))
    # A buffer made in inference mode would turn the weights into tensors that cannot be trained.
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
        vars(twin).update(vars(module), _flat_weights=[weight.detach().view(torch.float16) for weight in weights])
        RNNBase.flatten_parameters(twin)
        for weight, laid_out in zip(weights, vars(twin)["_flat_weights"]):
            if laid_out.data_ptr() != weight.data_ptr():
                weight.data = laid_out.view(torch.bfloat16)


def widen_under_autocast(patches: Patches) -> None:
    """torch 1.6's autocast hands half input to fp32 weights. Casting input and state up leaves the weights flat."""
    for owner, key, rule in rnn.entry_points():
        replace(patches, owner, key, _widening(rule, lookup(owner, key)))


def _widening(rule: Rule, original: Function) -> Function:
    def kernel(*args: Any) -> Any:
        if float_dtypes([args[rnn.weights_index(rule, args)]]) != {torch.float32} or not float_dtypes(args) & NARROW:
            return original(*args)
        # A cell calls linear inside, which autocast would turn to half again.
        enabled = autocast_enabled("cuda")
        set_autocast_enabled("cuda", False)
        try:
            return original(*rnn.cast_arguments(rule, args, torch.float32))
        finally:
            set_autocast_enabled("cuda", enabled)

    return kernel
