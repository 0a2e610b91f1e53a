"""The table of workloads: what each is there to show, and its shape on each kind of device."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Callable

from .models import Attention, Conv, Decoder, Gan, Gru, Mlp, Setting, Shape, Stft, Task, Transformer


class Size(enum.Enum):
    QUICK = "quick"
    # A CPU that emulates the 16-bit type takes tens of times as long over a step, so it gets small batches.
    SLOW_CPU = "slow-cpu"
    CPU = "cpu"
    GPU = "gpu"


@dataclass(frozen=True)
class Workload:
    build: Callable[[Setting], Task]
    # There is one for each Size, in its order.
    shapes: tuple[Shape, ...]
    # This is the call on which stock apex fails, if the workload is there for one.
    fix: str = ""
    # The model can keep that call in fp32 by hand. Where it cannot, the workaround is to stay at O1.
    by_hand: bool = False
    launch_bound: bool = False
    default: bool = True

    def shape(self, size: Size) -> Shape:
        return self.shapes[list(Size).index(size)]


def _unaligned(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
    return tuple(shape._replace(width=shape.width - 3) for shape in shapes)


_GAN = Shape(32, 2, 16), Shape(512, 2, 128), Shape(1024, 3, 512), Shape(1024, 4, 4096)
_ATTENTION = Shape(16, 1, 2, 16), Shape(512, 1, 2, 96), Shape(512, 2, 4, 256), Shape(768, 4, 16, 512)
_STFT = Shape(16, 2, 4, 16), Shape(512, 3, 4, 64), Shape(512, 6, 8, 128), Shape(1024, 6, 32, 256)
_GRU = Shape(16, 2, 4, 8), Shape(256, 2, 8, 24), Shape(512, 2, 64, 24), Shape(1024, 2, 64, 100)
_LARGE_CONV = Shape(16, 4, 8, 8), Shape(256, 4, 4, 48), Shape(256, 4, 16, 256), Shape(512, 4, 32, 512)
_SMALL_CONV = Shape(16, 4, 8, 8), Shape(32, 4, 8, 16), Shape(32, 4, 8, 16), Shape(256, 4, 8, 128)
_TRANSFORMER = Shape(32, 2, 2, 16), Shape(512, 2, 2, 64), Shape(512, 2, 8, 128), Shape(512, 6, 16, 256)
_DECODER = Shape(16, 2, 4, 4), Shape(256, 2, 8, 16), Shape(512, 2, 32, 24), Shape(768, 2, 64, 32)
_MLP, _DEEP_MLP = (Shape(16, 20, 8),) * len(Size), (Shape(16, 200, 8),) * len(Size)

WORKLOADS = {
    "spectral-gan": Workload(Gan, _GAN, "dot", by_hand=True),
    "einsum-attention": Workload(Attention, _ATTENTION, "einsum", by_hand=True),
    "stft-loss": Workload(Stft, _STFT, "stft", by_hand=True),
    "gru": Workload(Gru, _GRU, "RNNs", by_hand=True),
    "fp32-region": Workload(functools.partial(Attention, wide_scores=True), _ATTENTION, "disable_casts"),
    "conv-aligned-large": Workload(Conv, _LARGE_CONV),
    "conv-unaligned-large": Workload(Conv, _unaligned(_LARGE_CONV), default=False),
    "transformer": Workload(Transformer, _TRANSFORMER),
    "decoder": Workload(Decoder, _DECODER),
    "conv-aligned-small": Workload(Conv, _SMALL_CONV, launch_bound=True, default=False),
    "conv-unaligned-small": Workload(Conv, _unaligned(_SMALL_CONV), launch_bound=True),
    "mlp": Workload(Mlp, _MLP, launch_bound=True),
    "mlp-deep": Workload(Mlp, _DEEP_MLP, launch_bound=True, default=False),
    "mlp-fused": Workload(functools.partial(Mlp, fused=True), _MLP, launch_bound=True),
}
