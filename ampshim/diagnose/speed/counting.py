"""Counting and timing the ops that a step dispatches, and the host syncs among them."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ... import core
from ...core.base.compat import NARROW
from ...core.base.containers import tensors_in
from ...patching import Args, Function, Kwargs

# These ops are host syncs: the host needs their result, or its size, before it can go on.
_SYNCS = frozenset(
    """_local_scalar_dense allclose bincount equal is_nonzero item masked_select nonzero
    _unique2 unique_consecutive unique_dim""".split()
)
# `to` and `type_as` are among the copies because inference mode dispatches them without decomposing them.
_COPIES = frozenset("_foreach_copy_ _to_copy copy_ to type_as".split())
_PRODUCTS = frozenset("addbmm addmm addmv baddbmm bmm mm mv _addmm_activation _trilinear".split())
_PRODUCT_WORDS = ("convolution", "_rnn", "scaled_dot_product", "_attention_")
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(__file__))
_CORE = Path(core.__file__).parent
_BOOKKEEPERS = (str(_CORE / "copies"), str(_CORE / "training"))
# Code in these places only passes an op on.
_BETWEEN = (*_LIBRARIES, str(_CORE / "base"), str(_CORE / "casts"))
_OPTIMIZERS = os.path.join(_LIBRARIES[0], "optim", "")


@dataclass(frozen=True)
class Op:
    function: OpOverload
    seconds: float
    is_product: bool
    # A product keeps its (args, kwargs), with each tensor as a Shape, so that it can be replayed. Other ops have None.
    args: Any
    # A host sync keeps the file and line that asked for it, so that the report can name them.
    sync_site: str | None
    # This is the module in whose forward the op ran, as `OpCounter.label` gave it at the time.
    label: torch.nn.Module | None
    # Only mixed precision needs it: it converts to or from 16 bits, or is amp's own work on gradients and masters.
    is_cast: bool = False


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
        self.label: torch.nn.Module | None = None
        self.paused = False

    @property
    def syncs(self) -> list[str]:
        return [op.sync_site for op in self.ops if op.sync_site]

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        call: Function = func
        kwargs = kwargs or {}
        if self.paused or func.namespace in ("profiler", "prim"):
            return call(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view and name not in _COPIES and not _is_upload(name, args):
            return call(*args, **kwargs)
        start = time.perf_counter()
        result = call(*args, **kwargs)
        if func.is_view and name in _COPIES and result is args[0]:
            return result
        if self.timed:
            synchronize(self.device)
        seconds = time.perf_counter() - start
        product = name in _PRODUCTS or any(word in name for word in _PRODUCT_WORDS)
        site = self._caller() if self._waits(func, args, kwargs, result) else None
        is_cast = name in _COPIES and any(_is_cast(*pair) for pair in _copied(name, args, result))
        is_cast = is_cast or (not product and _is_bookkeeping())
        shapes = _shapes((args, kwargs)) if product else None
        self.ops.append(Op(func, seconds, product, shapes, site, self.label, is_cast))
        return result

    def _waits(self, func: OpOverload, args: Args, kwargs: Kwargs, result: object) -> bool:
        """Whether the host waits for the device in this op. On a CPU, whether it would if that were a GPU."""
        name = func.overloadpacket.__name__
        if name in _COPIES:
            pairs = _copied(name, args, result)
            crosses = any(_on_host(target) != _on_host(source) and target.numel() for target, source in pairs)
            given = {**{each.name: arg for each, arg in zip(func._schema.arguments, args)}, **kwargs}
            return crosses and not given.get("non_blocking")
        if func is torch.ops.aten.repeat_interleave.Tensor:
            return args[0].device.type == self.device.type and kwargs.get("output_size") is None
        if name in ("index", "index_put", "index_put_") and args[0].device.type == self.device.type:
            return _indexing_waits(args[0], tensors_in(args[1]), args[2] if name != "index" else None)
        return _is_upload(name, args) or (name in _SYNCS and args[0].device.type == self.device.type)

    def _caller(self) -> str | None:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            # torch's optimizers keep their step counts on the host, so reading one would be no sync on a GPU either.
            if os.path.join("torch", "optim", "") in frame.f_code.co_filename and self.device.type == "cpu":
                return None
            frame = frame.f_back
        return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _copied(name: str, args: Args, result: object) -> list[tuple[Tensor, Tensor]]:
    """Each target of a copy, with its source."""
    targets, sources = (args[0], args[1]) if name.endswith("_") else (result, args[0])
    return list(zip(tensors_in(targets), tensors_in(sources)))


def _is_cast(target: Tensor, source: Tensor) -> bool:
    are_floats = target.is_floating_point() and source.is_floating_point()
    return are_floats and (target.dtype in NARROW) != (source.dtype in NARROW)


def _is_bookkeeping() -> bool:
    """Whether ampshim asked for the op that is being dispatched, and not the script or its optimizer."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_BETWEEN):
        if frame.f_code.co_filename.startswith(_OPTIMIZERS):
            return False
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_BOOKKEEPERS)


def _on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _is_upload(name: str, args: Args) -> bool:
    """`torch.tensor(..., device=)` and a list used as an index make a blocking copy, which shows only as this op."""
    return name == "lift_fresh" and not _on_host(args[0]) and args[0].numel() > 0


def _indexing_waits(tensor: Tensor, indices: list[Tensor], value: Tensor | None) -> bool:
    """A mask's hits are counted on the host, and an index or a value that is on the host is copied over."""
    if any(_on_host(index) != _on_host(tensor) for index in indices):
        return True
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    if value is None or not _on_host(value) or value.numel() != 1:
        return has_mask
    # torch fills one mask with one number in a single kernel.
    return len(indices) > 1 if has_mask else not _on_host(tensor)


def _shapes(value: object) -> object:
    if isinstance(value, Tensor):
        return Shape(tuple(value.shape), value.stride() if value.layout is torch.strided else (), value.dtype)
    if isinstance(value, dict):
        return {name: _shapes(item) for name, item in value.items()}
    return tuple(map(_shapes, value)) if isinstance(value, (list, tuple)) else value
