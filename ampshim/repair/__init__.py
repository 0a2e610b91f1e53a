"""Repairs of real apex.amp, one file to a kind.

They are applied in this order, and each wraps what the earlier ones left. `track_levels` goes on last, and
cannot be skipped: the others, and `uninstall`, depend on it.
"""

from __future__ import annotations

from ..core.torch_patches.table import Fix
from . import (
    cast_lists,
    cast_wrappers,
    disable_casts,
    imports,
    loss_scale,
    model,
    optimizer,
    registration,
    rnn_wrappers,
)
from .initializing import track_levels

__all__ = ["FIXES", "track_levels"]

FIXES = (
    Fix(
        "imports",
        "An older apex fails on torch._six or torch.nn.backends.",
        imports.replace_backends,
        needed=imports.is_outdated,
    ),
    Fix("rules", "stft, dot, einsum and many other ops raise on 16-bit or mixed input.", cast_lists.apply),
    Fix(
        "disable_casts",
        "'AmpState' object has no attribute 'handle', or casts stay off after an exception.",
        disable_casts.apply,
    ),
    Fix(
        "wrappers",
        "O1 is slow, drops out=, refuses keywords and in-place ops, and crashes on or reuses a stale weight cast.",
        cast_wrappers.apply,
    ),
    Fix("rnn", "At O1, nn.RNN is not cast, and RNN weights that are not in one buffer crash.", rnn_wrappers.apply),
    Fix(
        "registration",
        "A function registered after amp.initialize is not cast, and a second initialize forgets the rest.",
        registration.apply,
    ),
    Fix("model", "A copy of a model runs the original's weights, and a model cannot be pickled.", model.apply),
    Fix(
        "optimizer",
        "Masters drift from the model, schedulers and closures break, and each gradient costs a host sync.",
        optimizer.apply,
    ),
    Fix("loss_scale", "The loss scale falls to zero, or amp.state_dict() fails.", loss_scale.apply),
)
