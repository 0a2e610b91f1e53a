"""Makes the CPU pass for a GPU in apex's Python code, so that real apex runs on a machine without one.

The numbers come from CPU kernels. Nothing here says anything of cuDNN, cuFFT or a GPU's speed.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from ampshim.core.base import compat
from ampshim.patching import Patches

_KINDS = ("Float", "Half", "Double", "BFloat16", "Int", "Long", "Byte", "Bool")
_TYPE = torch.Tensor.type


def for_steps(patches: Patches) -> None:
    """What apex needs all the time. None of it slows a call down."""
    patches.set(torch.Tensor, "is_cuda", True)
    patches.set(compat, "stream_handle", lambda index: 0)  # a CUDA build of torch would ask the driver
    patches.set(torch.version, "cuda", "12.1")  # apex lists bmm by this
    patches.set(torch.nn.RNNBase, "flatten_parameters", flatten)
    for kind in _KINDS:
        if hasattr(torch, f"{kind}Tensor"):
            patches.set(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))


def for_setup(patches: Patches) -> None:
    """What apex needs up to its first step. Left in place, it would count against apex's time."""
    patches.set(torch.Tensor, "type", _type)
    patches.set(torch, "tensor", on_host(torch.tensor))


def on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def host(value: Any) -> Any:
        return "cpu" if isinstance(value, str) and value.startswith("cuda") else value

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*map(host, args), **{name: host(value) for name, value in kwargs.items()})

    return wrapper


def _type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _TYPE(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def flatten(rnn: Any) -> None:
    """Lay an RNN's weights out as cuDNN does: one buffer, with the matrices first and then room for biases."""
    named: list[tuple[str, Any]] = [(name, getattr(rnn, name, None)) for layer in rnn._all_weights for name in layer]
    if not all(isinstance(weight, torch.Tensor) for _, weight in named) or len({w.dtype for _, w in named}) > 1:
        return
    room = 0 if rnn.bias else sum(weight.shape[0] for _, weight in named)
    buffer, start = torch.zeros(sum(w.numel() for _, w in named) + room).to(named[0][1].dtype), 0
    for _, weight in sorted(named, key=lambda pair: pair[0].startswith("bias")):
        weight.data = buffer[start : start + weight.numel()].view(weight.shape).copy_(weight.data)
        start += weight.numel()
