"""Keeping a script's `torch.compile` from starting a graph in the middle of a cast, a norm's Function or `scale_loss`.

Where a script's function is left to Python, dynamo tries each function that this calls by itself, and older releases
raise on ampshim's. A graph that starts in the script still traces through them.
"""

from __future__ import annotations

import os

from ...patching import Args, Function, Kwargs

# A frame has its file's name as it was imported, so this path must not be normalised.
_PACKAGE = __file__.rsplit(os.sep, 3)[0]
_PARTS = "core.base core.casts core.training builtin._engine builtin.amp builtin.normalization.norm_functions legacy"
_LEFT_ALONE = tuple(os.path.join(_PACKAGE, *part.split(".")) for part in _PARTS.split())


def is_worth_compiling(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    return not args[0].f_code.co_filename.startswith(_LEFT_ALONE) and call(*args, **kwargs)
