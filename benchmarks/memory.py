"""The memory that tensors take, on a GPU or a CPU."""

from __future__ import annotations

import gc
import weakref
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ampshim.core.base.containers import tensors_in

_PRODUCTS = frozenset("addmm baddbmm bmm convolution convolution_backward mm".split())


class _Ledger(TorchDispatchMode):
    """The CPU's allocator keeps no statistics, so this adds up the storages that are alive."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live = self.peak = 0
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
        self._enter(tensors + [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None])

    def _enter(self, tensors: list[torch.Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._leave, id(storage))
        self.peak = max(self.peak, self.live)

    def _leave(self, key: int) -> None:
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._enter(tensors_in(result))
        return result


class WideProducts(TorchDispatchMode):
    """Computes 16-bit products in fp32 and rounds the result, so that a CPU that emulates them can step a large model.

    A ledger that is entered later sees only the 16-bit result, so it counts what it would count without this.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
        # A call of mixed dtypes goes to torch as it is, so that what would crash still does.
        if func.overloadpacket.__name__ not in _PRODUCTS or dtypes not in ({torch.float16}, {torch.bfloat16}):
            return func(*args, **(kwargs or {}))
        dtype = dtypes.pop()
        result = func(*[arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args], **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        return tuple(None if each is None else each.to(dtype) for each in result)


def peak_bytes(step: Callable[[], Any], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device)
    ledger = _Ledger()
    with ledger:
        step()
    return ledger.peak


def held(device: torch.device) -> dict[str, int]:
    """What is alive between steps: bytes of tensors, and Python objects."""
    gc.collect()
    objects = len(gc.get_objects())
    if device.type == "cuda":
        return {"bytes": torch.cuda.memory_allocated(device), "objects": objects}
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return {"bytes": sum(sizes.values()), "objects": objects}
