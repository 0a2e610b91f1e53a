"""Real apex's norms, optimizers and parallel classes, where they cannot serve: under autocast, in fp32() or in bf16.

Both engines meet them, wherever apex is installed with its compiled extensions. The classes stay apex's own, and so
does every call that they get right.
"""

from __future__ import annotations

import sys

from ...core.base.compat import OLDEST_FOR_BUILTIN, TORCH
from ...core.torch_patches.table import Fix
from ...patching import Patches


def _apply(patches: Patches) -> None:
    # These import the supplied classes, which older torch cannot.
    from . import fused_steps, norms, parallel_layers

    for part in (norms, fused_steps, parallel_layers):
        part.apply(patches)


EXTENSIONS = Fix(
    "extensions",
    "apex's compiled norms overflow or raise at O1 and in fp32(), and its optimizers and DDP fail in bf16.",
    _apply,
    # The supplied package has no folder to search.
    needed=lambda: TORCH >= OLDEST_FOR_BUILTIN and bool(sys.modules["apex"].__path__),
)
