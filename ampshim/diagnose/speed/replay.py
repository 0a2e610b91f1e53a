"""Timing a step's matmuls and convolutions again, alone, in another dtype."""

from __future__ import annotations

import collections
import time
from typing import Any, Sequence

import torch

from ...core.base.compat import autocast_off
from ...core.casts.regions import uncast
from .counting import Op, Shape, synchronize

# The fused attention and RNN kernels are left out, because they carry state that a shape does not describe.
_REPLAYABLE = frozenset("addbmm addmm addmv baddbmm bmm mm mv convolution convolution_backward".split())
_MOST_SHAPES = 12


def speedup(products: Sequence[Op], dtype: torch.dtype, device: torch.device) -> float | None:
    """How many times faster than in fp32 the costliest products run in `dtype`. None if none can be replayed."""
    groups: dict[str, list[Op]] = collections.defaultdict(list)
    for op in products:
        if op.function.overloadpacket.__name__ in _REPLAYABLE and "stride=()" not in repr(op.args):
            groups[repr((op.function, op.args))].append(op)
    costliest = sorted(groups.values(), key=lambda ops: -sum(op.seconds for op in ops))[:_MOST_SHAPES]
    with torch.no_grad(), uncast(), autocast_off(("cuda", "cpu")):
        wide, narrow = (
            sum(len(ops) * _time(ops[0], each, device) for ops in costliest) for each in (torch.float32, dtype)
        )
    return wide / narrow if costliest else None


def _time(op: Op, dtype: torch.dtype, device: torch.device) -> float:
    def build(value: object) -> Any:
        if isinstance(value, Shape):
            # An expanded gradient has strides of zero, which a tensor to fill cannot have.
            stride = torch.empty(value.size, device="meta").stride() if 0 in value.stride else value.stride
            return torch.empty_strided(value.size, stride, dtype=dtype, device=device).fill_(0.01)
        return [build(item) for item in value] if isinstance(value, tuple) else value

    args, kwargs = build(op.args[0]), {name: build(value) for name, value in op.args[1].items() if name != "out"}
    times = []
    for _ in range(4):
        synchronize(device)
        start = time.perf_counter()
        op.function.overloadpacket(*args, **kwargs)
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
