"""The layers whose sizes keep them off Tensor Cores, which want multiples of 8."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from torch import nn
from torch.nn.modules.conv import _ConvNd

_MULTIPLE = 8


@dataclass(frozen=True)
class Misfit:
    layer: str
    what: str
    size: int
    nearest: int


def misfits(roots: Sequence[nn.Module], inputs: Mapping[int, tuple[int, ...]]) -> dict[nn.Module, list[Misfit]]:
    """The sizes that miss Tensor Cores, for each module that ran."""
    found: dict[nn.Module, list[Misfit]] = {}
    # The largest model is walked first, so that a layer gets its full name even if it was also called on its own.
    for root in sorted(roots, key=lambda root: -len(list(root.modules()))):
        for name, module in root.named_modules():
            if id(module) in inputs and module not in found:
                sizes = [(what, size) for what, size in _sizes(module, inputs[id(module)]) if size % _MULTIPLE]
                found[module] = [
                    Misfit(name or type(module).__name__, what, size, nearest(size)) for what, size in sizes
                ]
    return {module: items for module, items in found.items() if items}


def nearest(size: int) -> int:
    return max(_MULTIPLE, (size + _MULTIPLE // 2) // _MULTIPLE * _MULTIPLE)


def _sizes(module: nn.Module, input_shape: tuple[int, ...]) -> Iterator[tuple[str, int]]:
    if isinstance(module, nn.Linear):
        yield "in_features", module.in_features
        yield "out_features", module.out_features
        yield "batch size", math.prod(input_shape[:-1])
    elif isinstance(module, _ConvNd) and module.groups < max(2, module.in_channels):
        # Depthwise layers and a first layer's few channels are left out, because cuDNN has special kernels for them.
        per_group = "" if module.groups == 1 else " per group"
        if module.in_channels > 4:
            yield "in_channels" + per_group, module.in_channels // module.groups
        yield "out_channels" + per_group, module.out_channels // module.groups
    elif isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        yield "input_size", module.input_size
        yield "hidden_size", module.hidden_size
    elif isinstance(module, nn.MultiheadAttention):
        yield "head_dim", module.head_dim
