"""What a fix is, and the fixes that both engines share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import torch

from ...patching import Patches
from ..base.compat import TORCH
from ..casts import rnn
from ..training import ranks
from . import inheritance, loaders


@dataclass(frozen=True)
class Fix:
    name: str
    # What a user sees without it.
    symptom: str
    apply: Callable[[Patches], None]
    needed: Callable[[], bool] = lambda: True


NATIVE_RNN = Fix(
    "native_rnn",
    "Under torch 1.6's own autocast, an RNN fails with CUDNN_STATUS_BAD_PARAM.",
    rnn.repair_native_autocast,
    needed=lambda: TORCH == (1, 6),
)

SHARED = (
    NATIVE_RNN,
    Fix(
        "rnn_input",
        "nn.GRU, nn.LSTM and nn.RNN refuse input whose dtype is not that of their weights.",
        rnn.allow_mixed_input,
        needed=lambda: TORCH >= (2, 0),
    ),
    Fix(
        "regions",
        "Inside disable_casts() or fp32(), a backward pass, a recomputation or a DataParallel replica is still cast.",
        inheritance.keep_region,
    ),
    Fix("loaders", "A dataset's own arithmetic is cast.", loaders.keep_uncast, needed=loaders.has_fetchers),
    Fix(
        "distributed",
        "Under DistributedDataParallel, accumulation is wrong, or the ranks' masters and scales drift apart.",
        ranks.watch_ddp,
        needed=torch.distributed.is_available,
    ),
)
