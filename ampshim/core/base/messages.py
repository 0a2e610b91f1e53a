"""How ampshim speaks: on rank 0 alone, and each piece of advice once."""

from __future__ import annotations

import logging
import os
import warnings

import torch.distributed as dist

from .state import current, installation

log = logging.getLogger("ampshim")


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return _from_environment("WORLD_SIZE", 1)


def is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return _from_environment("RANK", 0) == 0


def _from_environment(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else default


def say(text: str) -> None:
    """Print a line of apex's own interface, which `verbosity=0` silences."""
    if current.verbosity > 0 and is_first_rank():
        print(text)


def warn_once(text: str) -> None:
    if installation.patches.claim(text) and is_first_rank():
        warnings.warn(f"ampshim: {text}", stacklevel=3)
