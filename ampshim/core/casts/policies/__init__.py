"""Applying one rule to one call. Each policy is a class that says when it may act, and what it does then."""

from __future__ import annotations

from ....rules import Policy, Rule
from .arithmetic import Operator, Pairwise, Scale, Sum
from .common import Call, Promote
from .floats import AlwaysFloat, Float, Observe, Quantize, Statistics, Window, asks_for_dtype
from .products import Attention, Product, Recurrent
from .writes import Fill, Write

__all__ = ["Call", "asks_for_dtype", "policy_of"]

_CLASSES = {
    Policy.HALF: Product,
    Policy.ATTENTION: Attention,
    Policy.RNN: Recurrent,
    Policy.FLOAT: Float,
    Policy.ALWAYS_FLOAT: AlwaysFloat,
    Policy.PROMOTE: Promote,
    Policy.SUM: Sum,
    Policy.SCALE: Scale,
    Policy.QUOTIENT: Operator,
    Policy.PAIRWISE: Pairwise,
    Policy.QUANTIZE: Quantize,
    Policy.OBSERVE: Observe,
    Policy.WRITE: Write,
    Policy.FILL: Fill,
    Policy.STATISTICS: Statistics,
    Policy.WINDOW: Window,
}


def policy_of(rule: Rule) -> Promote:
    """The policy of any rule but a NATIVE one, which leaves all the work to torch."""
    return _CLASSES[rule.policy](rule)
