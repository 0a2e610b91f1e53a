"""`ampshim.fp32()`: a region that computes in fp32 at every level, with 16-bit weights too."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch

from ...rules import Policy, Rule
from ..base.compat import HAS_FUNCTION_MODE
from ..base.state import Region, installation, run, thread
from . import guards, policies
from .regions import inside
from .rule_table import RULES

# A mode does not see inside torch's Python functions, so those that hide a matmul need a rule of their own.
_ATTENTION = Rule("multi_head_attention_forward", Policy.HALF, "", ())
_BY_FUNCTION_NAME = {
    name: rule
    for rule in (*RULES.values(), _ATTENTION)
    for name in (rule.name, *rule.kernels)
    if rule.policy not in (Policy.NATIVE, Policy.STATISTICS) and name not in ("cpu", "__ipow__")
}
_BY_FUNCTION_NAME["__rmatmul__"] = RULES["matmul"]


@contextlib.contextmanager
def fp32() -> Iterator[None]:
    with inside(Region.FP32, ("cuda", "cpu")), _widening():
        yield


def _widening() -> contextlib.AbstractContextManager[Any]:
    if HAS_FUNCTION_MODE:
        return _Widen()
    if not installation.active:
        raise RuntimeError(f"On torch {torch.__version__}, ampshim.fp32() needs ampshim.install() to be called first.")
    if run.patches.claim("guards for fp32()"):
        guards.install(rule for rule in RULES.values() if guards.needs_guard(rule))
    return contextlib.nullcontext()


if HAS_FUNCTION_MODE:

    class _Widen(torch.overrides.TorchFunctionMode):
        """Widens the ops that have a rule. Widening every op would lose writes through views."""

        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            kwargs = kwargs or {}
            name = getattr(function, "__name__", "")
            in_place = guards.is_in_place(name)
            rule = _BY_FUNCTION_NAME.get(name[:-1] if in_place and name != "__setitem__" else name)
            if rule is None or thread.region is not Region.FP32:
                return function(*args, **kwargs)
            in_place = in_place or bool(kwargs.get("inplace"))
            return policies.apply(rule, function, args, kwargs, half=None, in_place=in_place)
