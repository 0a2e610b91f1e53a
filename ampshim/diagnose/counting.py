"""Counting and timing the ops that a step dispatches, and the host syncs among them."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.containers import tensors_in

# The host needs their result, or its size, before it can go on.
_SYNCS = frozenset("_local_scalar_dense equal is_nonzero item masked_select nonzero _unique2 unique_dim".split())
_PRODUCTS = frozenset("addbmm addmm addmv baddbmm bmm mm mv _addmm_activation _trilinear".split())
_PRODUCT_WORDS = ("convolution", "_rnn", "scaled_dot_product", "_attention_")
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(__file__))


@dataclass(frozen=True)
class Op:
    function: Any
    seconds: float
    is_product: bool
    # For a product, the arguments, with each tensor as a Shape.
    args: Any
    # For a host sync, the file and line that asked for it.
    sync_site: str | None
    # Whatever `OpCounter.label` was at the time.
    label: Any


@dataclass(frozen=True)
class Shape:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class OpCounter(TorchDispatchMode):
    """Records every op but the views. With `timed`, it waits for each, so that its time is its own."""

    def __init__(self, device: torch.device, *, timed: bool = False) -> None:
        super().__init__()
        self.device, self.timed = device, timed
        self.ops: list[Op] = []
        self.label: Any = None
        self.paused = False

    @property
    def syncs(self) -> list[str]:
        return [op.sync_site for op in self.ops if op.sync_site]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call: Callable[..., Any] = func
        kwargs = kwargs or {}
        if self.paused or func.is_view or func.namespace in ("profiler", "prim"):
            return call(*args, **kwargs)
        name = func.overloadpacket.__name__
        start = time.perf_counter()
        result = call(*args, **kwargs)
        if self.timed:
            synchronize(self.device)
        seconds = time.perf_counter() - start
        product = name in _PRODUCTS or any(word in name for word in _PRODUCT_WORDS)
        site = self._sync_site(name, args, result)
        self.ops.append(Op(func, seconds, product, _shapes((args, kwargs)) if product else None, site, self.label))
        return result

    def _sync_site(self, name: str, args: Any, result: Any) -> str | None:
        if name in ("_to_copy", "copy_"):
            source = args[name == "copy_"]
            reads = isinstance(source, Tensor) and source.device.type != "cpu" and result.device.type == "cpu"
        elif name == "index":
            reads = any(index.dtype is torch.bool for index in tensors_in(args[1]))
        else:
            reads = name in _SYNCS and args[0].device.type == self.device.type
        if not reads:
            return None
        frame: Any = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            # torch's optimizers keep their step counts on the host, wherever the weights are.
            if os.path.join("torch", "optim", "") in frame.f_code.co_filename and self.device.type == "cpu":
                return None
            frame = frame.f_back
        return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _shapes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Shape(tuple(value.shape), value.stride() if value.layout is torch.strided else (), value.dtype)
    if isinstance(value, dict):
        return {name: _shapes(item) for name, item in value.items()}
    return tuple(map(_shapes, value)) if isinstance(value, (list, tuple)) else value
