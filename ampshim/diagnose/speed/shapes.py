"""The layers whose sizes keep them off Tensor Cores, which want multiples of 8.

Only a size that is seen to lie between two layers is named, since any other may be set by the data or the task.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, NamedTuple

from torch import nn
from torch.nn.modules.conv import _ConvNd

from .recording import Recording, widths

_MULTIPLE = 8


@dataclass(frozen=True)
class Misfit:
    layer: str
    what: str
    size: int
    nearest: int


class _Layer(NamedTuple):
    name: str
    module: nn.Module
    # These are the widths of its input and of its output.
    takes: int
    gives: int


def misfits(recording: Recording) -> dict[nn.Module, list[Misfit]]:
    """The sizes that miss Tensor Cores and are free to change, for each module that ran."""
    layers = _layers(recording)
    fixed = _fixed_widths(layers, recording)
    found: dict[nn.Module, list[Misfit]] = {}
    for layer, after in zip(layers, [*layers[1:], None]):
        feeds_next = after is not None and after.takes == layer.gives
        sizes = [
            *(_input_sizes(layer.module) if layer.takes not in fixed else ()),
            *(_output_sizes(layer.module) if layer.gives not in fixed and feeds_next else ()),
            *_batch_sizes(layer.module, recording),
        ]
        found[layer.module] = [
            Misfit(layer.name, what, size, nearest(size)) for what, size in sizes if size % _MULTIPLE
        ]
    return {module: items for module, items in found.items() if items}


def nearest(size: int) -> int:
    return max(_MULTIPLE, (size + _MULTIPLE // 2) // _MULTIPLE * _MULTIPLE)


def _layers(recording: Recording) -> list[_Layer]:
    """The layers that can change a width, in the order in which they first ran."""
    named: dict[int, tuple[str, nn.Module]] = {}
    # The largest model is walked first, so that a layer gets its full name even if it was also called on its own.
    for root in sorted(recording.roots, key=lambda root: -len(list(root.modules()))):
        for name, module in root.named_modules():
            named.setdefault(id(module), (name or type(module).__name__, module))
    ran = [named[key] for key in recording.inputs if key in named]
    return [_Layer(name, module, *pair) for name, module in ran for pair in [widths(module)] if pair]


def _fixed_widths(layers: list[_Layer], recording: Recording) -> set[int]:
    """A skip connection ties layers of one width together, so a width that is fixed anywhere is fixed everywhere."""
    fixed = {size for shape in recording.outer_shapes for size in shape} | {layer.gives for layer in layers[-1:]}
    fixed |= {layer.gives for layer in layers if layer.module in recording.last_layers}
    made: set[int] = set()
    for layer in layers:
        if layer.takes not in made:
            fixed.add(layer.takes)
        made.add(layer.gives)
    return fixed


def _input_sizes(module: nn.Module) -> Iterator[tuple[str, int]]:
    if isinstance(module, nn.Linear):
        yield "in_features", module.in_features
    elif isinstance(module, _ConvNd):
        # A few channels are left out, because cuDNN has special kernels for them.
        yield from _channels(module, "in_channels") if module.in_channels > 4 else ()
    elif isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        yield "input_size", module.input_size
    elif isinstance(module, nn.MultiheadAttention):
        yield "head_dim", module.head_dim


def _output_sizes(module: nn.Module) -> Iterator[tuple[str, int]]:
    if isinstance(module, nn.Linear):
        yield "out_features", module.out_features
    elif isinstance(module, _ConvNd):
        yield from _channels(module, "out_channels")
    elif isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        yield "hidden_size", module.hidden_size


def _channels(module: _ConvNd, name: str) -> Iterator[tuple[str, int]]:
    # Depthwise layers are left out, because cuDNN has special kernels for them.
    if module.groups < max(2, module.in_channels):
        yield name + ("" if module.groups == 1 else " per group"), getattr(module, name) // module.groups


def _batch_sizes(module: nn.Module, recording: Recording) -> Iterator[tuple[str, int]]:
    """Rows are a batch only if the model was given that many. Otherwise they count tokens or pixels too."""
    shape = recording.inputs[id(module)]
    if isinstance(module, nn.Linear) and len(shape) == 2:
        if any(recording.inputs.get(id(root), ())[:1] == shape[:1] for root in recording.roots):
            yield "batch size", shape[0]
