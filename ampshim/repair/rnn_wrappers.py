"""O1's casts for nn.GRU, nn.LSTM and nn.RNN."""

from __future__ import annotations

from typing import Any

from ..core.base.imitation import lookup
from ..core.base.state import Region, current, thread
from ..core.casts import rnn
from ..patching import Args, Function, Kwargs
from ..rules import Rule
from .apex_modules import amp, by_name


def new_rnn_cast(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    """apex wraps one of the two places where a kernel is looked up, and today's nn.RNN uses the other."""
    given = by_name(call, args, kwargs)
    for owner, key, rule in rnn.entry_points():
        if rule.name == given["fn"].lower():
            amp("utils").set_func_save(given["handle"], owner, key, _narrowing(rule, lookup(owner, key)))


def _narrowing(rule: Rule, kernel: Function) -> Function:
    def wrapper(*args: Any) -> Any:
        if current.level.dtype is None or thread.region is not Region.NORMAL or not args[0].is_cuda:
            return kernel(*args)
        return kernel(*rnn.cast_arguments(rule, args, current.level.dtype))

    return wrapper
