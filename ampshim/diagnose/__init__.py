"""Finding out why training is slow, overflows or does not start."""

from __future__ import annotations

import torch

from ..core.base.compat import OLDEST_FOR_BUILTIN, TORCH


def require_modern_torch() -> None:
    if TORCH < OLDEST_FOR_BUILTIN:
        raise RuntimeError(f"explain needs torch 2.3 or later, and this is torch {torch.__version__}. Upgrade torch.")
